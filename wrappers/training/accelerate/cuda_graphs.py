"""Choosing the device, and capturing a call on a GPU."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from wrappers.console import say
from wrappers.training.accelerate.replayed import Capture


def choose_device(cuda: bool) -> torch.device:
    """A GPU if one is wanted and works. This torch may see one that it has no kernels for."""
    if cuda and torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").add(1).item()
            return torch.device("cuda")
        except RuntimeError as error:
            say(f"This torch cannot use the GPU ({_first_line(error)}), so the run uses the CPU.")
    return torch.device("cpu")


class CudaGraphs:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def call(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        """A real call, on the side stream that a capture requires."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")  # Adam cannot know that a capture will follow
            outputs = function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def capture(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Capture:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=self._stream), _without_waits():  # records the work without doing it
                outputs = function(*inputs)
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # which torch leaves undone if it is the end of the capture that fails
            return Capture(self.call(function, inputs), f"no CUDA graph could be captured ({_first_line(error)})")
        graph.replay()
        return Capture(outputs, None, lambda: graph.replay)


@contextlib.contextmanager
def _without_waits() -> Iterator[None]:
    """Torch refuses a wait for the GPU before CUDA does, whose refusal would leave the random generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
