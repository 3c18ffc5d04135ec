import pytest

from wrappers.training import run


@pytest.fixture(autouse=True)
def _without_curves(monkeypatch):
    """Drawing takes longer than these runs."""
    monkeypatch.setattr(run, "save_curves", lambda folder, title: None)
