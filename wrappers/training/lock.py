"""One writer to a run folder."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from wrappers.errors import UsageError

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file that is never replaced. The system lets go when the process ends, however it ends."""
    with path.open("r+b", buffering=0) as file:
        file.seek(2**31 - 2)  # Windows bars everyone from the locked byte
        try:
            _lock(file.fileno())
        except (BlockingIOError, PermissionError):
            raise UsageError(
                f"Another process is training in {path.parent}. Stop it or let it finish, or choose another --run-dir."
            ) from None
        except OSError as error:  # some clusters' file systems have no locks
            warnings.warn(f"Cannot lock {path} ({error.strerror}). Start no second run in that folder.", stacklevel=1)
        yield
