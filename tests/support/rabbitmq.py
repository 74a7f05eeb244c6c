"""A RabbitMQ node with its MQTT plugin, default limits, and every listener on loopback."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.processes import Broker, find_free_port, wait_until

_ERLANG_FLAGS = "+S 1:1 +SDcpu 1:1 +SDio 2 +sbwt none +sbwtdcpu none +sbwtdio none"


class RabbitMQ(Broker):
    def __init__(self, program, directory, epmd_port, extra_config):
        self.port = find_free_port()
        self.url, self.command = f"mqtt://127.0.0.1:{self.port}", [program]
        self.log_file = directory / "rabbitmq.log"
        (directory / "enabled_plugins").write_text("[rabbitmq_mqtt].\n")
        (directory / "rabbitmq.conf").write_text(
            f"listeners.tcp = none\nmqtt.listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"distribution.listener.interface = 127.0.0.1\n{extra_config}"
        )
        self.environment = os.environ | {
            "PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            # Unlike the server's own arguments, these reach its helper nodes too.
            "ERL_FLAGS": f"{_ERLANG_FLAGS} -start_epmd false",
            "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": "streamdet@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory),
            "RABBITMQ_LOGS": "-",
        }

    def start(self):
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                self.command, env=self.environment, stdout=log, stderr=log
            )
        wait_until(lambda: self.is_listening() or self.process.poll() is not None, 150)
        assert self.process.poll() is None, self.log_file.read_text()

    def enable_persistence(self):
        """RabbitMQ has it by default."""


@contextmanager
def run_rabbitmq(program, directory, extra_config=""):
    """The port mapper is started here, since the one that Erlang starts would outlive the node."""
    epmd_port, path = find_free_port(), f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["epmd", "-address", "127.0.0.1", "-port", str(epmd_port)]
    with subprocess.Popen(command, env={"PATH": path}) as epmd:
        broker = RabbitMQ(program, directory, epmd_port, extra_config)
        try:
            broker.start()
            yield broker
        finally:
            broker.stop()
            epmd.terminate()
