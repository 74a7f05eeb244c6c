import numpy as np
import pytest

from support.examples import NORMAL_AR


@pytest.fixture
def input_files(tmp_path, monkeypatch, detector, episode):
    """A working directory with the detector `d`, the model `m` and the recording `live.npy`."""
    monkeypatch.chdir(tmp_path)
    detector.save("d")
    NORMAL_AR.save("m")
    np.save("live.npy", episode)
