import shutil

import pytest
import torch

from wrappers.training.accelerate import replayed
from wrappers.training.accelerate.graphed import compiling


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of compiled code, which starts empty."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "hybridrl" / "compiled"


@pytest.fixture
def compiler(cache):
    """`graphed` compiles."""
    torch.manual_seed(0)
    with compiling(True, torch.device("cpu")):
        yield


@pytest.fixture
def replays(monkeypatch):
    """It has an entry for each replay."""
    made, call = [], replayed._Replay.__call__
    monkeypatch.setattr(replayed._Replay, "__call__", lambda *given: made.append(None) or call(*given))
    return made
