import fcntl
import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from numba.core.dispatcher import Dispatcher

import streamdet
from support.examples import NORMAL_AR, TARGET_HMM
from support.http_server import run_recording_server
from support.prerequisites import skip_or_fail
from support.processes import Broker, Engines

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the processes that tests start

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def serialise_compilation(compile):
    """Lock each kernel's compilation, so that other workers load it from the cache."""

    def compile_locked(dispatcher, signature):
        if not (directory := dispatcher._cache.cache_path):
            return compile(dispatcher, signature)
        with Path(directory, f"{dispatcher.py_func.__qualname__}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile(dispatcher, signature)

    return compile_locked


Dispatcher.compile = serialise_compilation(Dispatcher.compile)


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Gives each test, and the processes that it starts, a default state directory of its own."""
    directory = tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_STATE_HOME", str(directory))
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    return directory


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("STREAMDET_DATA", "unset"))
    if not (directory / "bearings").is_dir():
        skip_or_fail("STREAMDET_DATA does not name the directory of public recordings")
    return directory


@pytest.fixture
def broker(tmp_path):
    program = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin:/usr/local/sbin")
    if program is None:
        skip_or_fail("mosquitto is not installed")
    broker = Broker(program, tmp_path)
    broker.start()
    yield broker
    broker.stop()


@pytest.fixture
def server():
    with run_recording_server() as server:
        yield server


@pytest.fixture
def engines(tmp_path, detector):
    """Starts `streamdet run` in a directory that contains pump.detector."""
    detector.save(tmp_path / "pump.detector")
    engines = Engines(tmp_path)
    yield engines
    engines.kill()


@pytest.fixture(scope="session")
def detector():
    return streamdet.Detector(background=NORMAL_AR, targets={"rough": TARGET_HMM}, threshold=20)


@pytest.fixture(scope="session")
def episode():
    """The target is present from sample 1,000 to 2,000."""
    parts = (
        NORMAL_AR.sample(1000, seed=1),
        TARGET_HMM.sample(1000, seed=2),
        NORMAL_AR.sample(1500, seed=3),
    )
    recording = np.concatenate(parts)
    recording.flags.writeable = False
    return recording
