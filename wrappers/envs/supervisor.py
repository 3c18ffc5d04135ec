"""What all the copies of a run share: their numbers, and the restarts that are left."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

from wrappers.console import say
from wrappers.errors import UsageError

_LEAST_SECONDS_TO_BUILD = 60.0  # a simulator may well start more slowly than it steps
_SECONDS_BETWEEN_TRIES = 1.0  # a port or a licence can take a moment to come free
SECONDS_TO_CLOSE_A_FAILED_COPY = 5.0
SCARCE = (
    "Copy {} failed to open, though an earlier one did. If each needs its own port or folder, use --index-kwarg. "
    "If few may be open, lower --num-envs and add --share-envs. If a process may hold one, use --vectorization async."
)


@dataclasses.dataclass
class Supervisor:
    max_restarts: int = 0
    step_timeout: float | None = None
    give_up: Callable[[], bool] = bool  # whether to stop waiting for a worker
    restarts: int = 0
    taken: dict[int, Any] = dataclasses.field(default_factory=dict)  # with the bare environment, if it is local

    @property
    def build_timeout(self) -> float | None:
        return self.step_timeout and max(10 * self.step_timeout, _LEAST_SECONDS_TO_BUILD)

    def take_number(self) -> int:
        """The lowest that no open copy has."""
        number = next(each for each in itertools.count() if each not in self.taken)
        self.taken[number] = None
        return number

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            del self.taken[number]

    def restart(self, number: int, error: Exception, start_again: Callable[[], Any]) -> Any:
        """Try for as long as restarts are left, and then raise the error. A fresh copy would not cure bad input."""
        while not (isinstance(error, UsageError) or self.give_up()):
            if self.restarts >= self.max_restarts:
                used = f"All {self.max_restarts:,} restarts are used up. " * bool(self.max_restarts)
                error.add_note(f"{used}--max-restarts N starts a copy that fails again, up to N times.")
                break
            self.restarts += 1
            say(
                f"Copy {number} failed ({type(error).__name__}: {error!s:.200}) and loses its episode. "
                f"Restart {self.restarts:,} of {self.max_restarts:,}."
            )
            try:
                return start_again()
            except Exception as again:
                error = again
                time.sleep(_SECONDS_BETWEEN_TRIES)
        raise error


def require_own(taken: dict[int, Any], number: int, bare_env: Any) -> None:
    taken[number] = None
    if any(each is bare_env for each in taken.values()):
        raise UsageError(
            "The factory gave the same environment twice, so the copies would step each other. Make it build a "
            "new one at each call. If there can be only one, use --num-envs 1 --share-envs."
        )
    taken[number] = bare_env
