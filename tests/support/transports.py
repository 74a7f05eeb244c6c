"""Builds transports, records their troubles, and configures brokers for tests."""

import asyncio
import functools
import getpass
import subprocess
import time
from collections import Counter
from pathlib import Path

import msgspec

from streamdet.transports import SINKS, SOURCES
from streamdet.transports.contract import Host


def run_async(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def _build(registry, type, **table):
    cls = registry[type]
    return cls(msgspec.convert(table, cls.settings_type, dec_hook=lambda _, text: Path(text)))


make_source, make_sink = functools.partial(_build, SOURCES), functools.partial(_build, SINKS)


class TroubleRecorder(Counter):
    causes = ""

    def record(self, cls, cause, count):
        self[cls] += count
        self.causes += cause + "\n"

    def host(self, **fields):
        return Host(self.record, **fields)


async def wait_until_async(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.005)


async def receive_payloads(source, count):
    payloads = []
    while len(payloads) < count:
        await asyncio.wait_for(source.wait(), 20)
        payloads += [payload for _, payload in source.drain()]
    return payloads


def make_payloads(*bounds):
    return [b"%d" % number for number in range(*bounds)]


def reconfigure_broker(broker, text):
    """Restart `broker` with a listener line followed by the config `text`."""
    broker.stop()
    header = f"user {getpass.getuser()}\nlistener {broker.port} 127.0.0.1\n"
    broker.config.write_text(header + text)
    broker.start()


def write_certificate(directory, name, signer=None, address="127.0.0.1", has_key_usage=True):
    """Write NAME.crt and NAME.key. Strict X.509 mode refuses a CA without `has_key_usage`."""
    command = (
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    )
    command += f" -keyout {name}.key -out {name}.crt"
    if signer:
        command += f" -CA {signer}.crt -CAkey {signer}.key -addext subjectAltName=IP:{address}"
        command += " -addext basicConstraints=CA:FALSE"
    elif has_key_usage:
        command += " -addext keyUsage=keyCertSign"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
