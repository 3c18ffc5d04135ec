"""The global random generators: torch's, which scripts draw from, and Python's and NumPy's, which environments may."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def torch_states(device: torch.device) -> dict[str, Any]:
    states = {"cpu_random": torch.get_rng_state()}
    if device.type == "cuda":
        states["cuda_random"] = torch.cuda.get_rng_state()
    return states


def set_torch_states(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["cpu_random"])
    if device.type == "cuda" and "cuda_random" in states:  # a run may move from a CPU
        torch.cuda.set_rng_state(states["cuda_random"])


@contextlib.contextmanager
def streams_kept(device: torch.device) -> Iterator[None]:
    """Whatever the block draws or seeds, the generators go on afterwards from where they were."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch_states(device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        set_torch_states(tensors, device)
