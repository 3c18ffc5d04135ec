import runpy
from unittest import mock

import pytest

from tests.scripts import ROOT


@pytest.mark.parametrize(
    "name",
    ["costs", "env_speed", "four_rooms", "gpu_speed", "growth", "overhead", "peer_speed", "simulators", "update_speed"],
)
def test_ctrl_c_ends_a_timing_program_without_a_traceback(name, monkeypatch):
    monkeypatch.setattr("tyro.cli", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        runpy.run_path(str(ROOT / "benchmark" / f"{name}.py"), run_name="__main__")
