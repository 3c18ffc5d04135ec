"""Turning C++ into a loaded library, through a cache on disk."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from wrappers.cache import cache_folder

Pause = Callable[[], contextlib.AbstractContextManager[None]]

# None of these lets the compiler assume that numbers are finite.
_FLAGS = "-std=c++17 -O2 -march=native -ftree-vectorize -fopenmp-simd -fno-math-errno -fno-trapping-math"
_FLAGS += " -ffp-contract=fast -fno-strict-aliasing -fno-exceptions -fPIC -w"


class CompilerError(Exception):
    """The C++ compiler is missing, or has failed."""


class Toolchain:
    """The compiler that `CXX` names, or else `c++`. Building one checks that it runs.

    Whatever is not in the cache is compiled within `pause()`.
    """

    def __init__(self, pause: Pause = contextlib.nullcontext) -> None:
        self._pause = pause
        self.kernels: dict[str, tuple[ctypes.CDLL, int]] = {}  # where each loop that a run has loaded lies
        self._command = [*compiler_command(), *_FLAGS.split()]
        # Its macros give its version and this processor's instructions, so unlike machines can share a home folder.
        self._identity = " ".join(self._command) + "".join(sorted(self._run("", "-dM", "-E").splitlines()))

    def load(self, source: str) -> ctypes.CDLL:
        name = hashlib.sha256((self._identity + source).encode()).hexdigest()[:32] + ".so"
        if folder := cache_folder("compiled"):
            with contextlib.suppress(OSError):  # not cached, or damaged
                return ctypes.CDLL(str(_checked(folder / name)))
        try:
            with self._pause(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                self._run(source, "-shared", "-o", str(built := Path(scratch, name)))
                if folder := cache_folder("compiled"):
                    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
                        return ctypes.CDLL(str(_keep(built, folder)))
                return ctypes.CDLL(str(built))
        except OSError as error:
            raise CompilerError(str(error)) from error

    def _run(self, source: str, *options: str) -> str:
        command = [*self._command, *options, "-x", "c++", "-"]
        try:
            done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CompilerError(f"{command[0]}: {error.strerror}") from error
        if done.returncode:
            reasons = [line for line in done.stderr.splitlines() if "error" in line]
            raise CompilerError(reasons[0][:200] if reasons else f"{command[0]} ended with status {done.returncode}")
        return done.stdout


def compiler_command() -> list[str]:
    """`CXX` is a program's path, or a command as a shell reads it. On Windows a backslash escapes nothing."""
    text = os.environ.get("CXX", "")
    if shutil.which(text):
        return [text]
    try:
        return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text) or ["c++"]
    except ValueError as error:
        raise CompilerError(f"CXX={text}: {error}") from None


def _keep(built: Path, folder: Path) -> Path:
    """Other runs may be writing the same file, so it appears whole or not at all."""
    code = built.read_bytes()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (whole := Path(scratch, built.name)).touch(mode=0o600)
        whole.write_bytes(code + hashlib.sha256(code).digest())
        return whole.replace(folder / built.name)


def _checked(library: Path) -> Path:
    """Loading a file that was cut short would crash the process, so each ends with a digest of the rest."""
    content = library.read_bytes()
    if hashlib.sha256(content[:-32]).digest() != content[-32:]:
        raise OSError(f"{library} is damaged")
    return library
