"""What copies of an environment have in common, such as the variables of their modules and classes.

A pickler finds it, as it reaches all that an object holds, and refuses what belongs to one process: a file, a socket, a
thread, a lock or a pointer. The bytes are never loaded.
"""

import contextlib
import functools
import gc
import hashlib
import logging
import multiprocessing
import pickle
import random
import struct
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator, MappingView, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from wrappers.console import say

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_OURS = {"algos", "gymnasium", "wrappers"}
_CODE = types.ModuleType, type, types.FunctionType
_HOLDERS = types.GeneratorType, types.CellType, types.MappingProxyType, MappingView, property, staticmethod, classmethod
_OPAQUE = (
    *(types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType, functools.cached_property, weakref.ref),
    *(logging.Logger, logging.Handler, struct.Struct),
)
_SOMETHING = "something that they share"
_WATCHED: weakref.WeakSet["Shared"] = weakref.WeakSet()


class TiedError(Exception):
    """Why copies must stay in one process."""


class Shared:
    """All that the first copy and the last both reach, watched for a change until `forget`."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self._ends, self._packages = (envs[0], envs[-1]), set[str]()
        layer: Any = envs[0]
        while isinstance(layer, gym.Env):
            self._packages.add(type(layer).__module__.partition(".")[0])
            layer = vars(layer).get("env")
        self._things, self._changed = self._find(), ""
        self._has_warned: Any = None  # once they are parted, a flag that all forks see
        self.accept()
        _WATCHED.add(self)

    def require_unchanged(self) -> None:
        self.look()
        if self._changed:
            raise TiedError(f"they change {self._changed}")
        self._find()  # they may have opened something since

    def part(self) -> None:
        self._has_warned = multiprocessing.RawValue("b")

    def look(self) -> None:
        """A change that first shows after the copies were parted can only be reported."""
        if not self._changed:
            now = self._digests()
            self._changed = next((name for name, digest in now.items() if self._accepted.get(name) != digest), "")
        if self._changed and self._has_warned is not None and not self._has_warned.value:
            self._has_warned.value = True
            say(
                f"Since the environments moved to several processes, {self._changed} has changed in one of them, "
                "unseen by the others. If that matters, train with --vectorization sync."
            )

    def accept(self) -> None:
        self._accepted = self._digests()

    def forget(self) -> None:
        _WATCHED.discard(self)

    def _digests(self) -> dict[str, bytes]:
        """Of each variable, by which a change is named, and last of the whole."""
        try:
            whole, digests = self._census(self._things), {}
            for owner in whole.owners:
                for name, each in _variables(owner).items():
                    digests[f"{owner.__name__}.{name}"] = self._census(each, enters_code=False).digest.digest()
        except TiedError:
            return {_SOMETHING: b""}
        return digests | {_SOMETHING: whole.digest.digest()}

    def _find(self) -> list[Any]:
        spec = self._ends[0].unwrapped.spec
        source = sys.modules.get(str(spec and spec.entry_point).partition(":")[0])  # that of a registered factory
        one, other = (self._census([env, source]).memo.copy() for env in self._ends)
        return [thing for key, (_, thing) in one.items() if key in other]

    def _census(self, root: Any, enters_code: bool = True) -> Any:
        try:
            (census := _Census(self._packages, enters_code)).dump(root)
        except TiedError:
            raise
        except Exception as error:
            raise TiedError(f"they hold more than data ({error!s:.100})") from None
        return census


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """For opening, filming and closing copies. What that changes, such as a count of instances, ties none together."""
    for shared in _WATCHED:
        shared.look()
    try:
        yield
    finally:
        for shared in _WATCHED:
            shared.accept()


class _Census(pickle.Pickler):
    """It enters the modules, classes and functions of the user, and those of the installed `packages`."""

    def __init__(self, packages: set[str], enters_code: bool) -> None:
        self._packages, self._enters_code, self.owners = packages, enters_code, list[Any]()
        self.digest = digest = hashlib.sha1(usedforsecurity=False)
        file = types.SimpleNamespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
        super().__init__(file, protocol=5)  # which hands over large arrays without a copy

    def reducer_override(self, thing: Any) -> Any:
        inside: Any = None
        if isinstance(thing, _CODE) and thing is not object:
            inside = self._inside_code(thing) if self._enters_code else None
        elif isinstance(thing, gym.Env):  # whose own pickle may leave out just what matters
            inside = type(thing), vars(thing)
        elif isinstance(thing, functools._lru_cache_wrapper):  # what it has cached, a fork can compute again
            inside = thing.__wrapped__
        elif isinstance(thing, _HOLDERS):
            inside = gc.get_referents(thing)
        elif not (isinstance(thing, _OPAQUE) or _is_global_generator(thing)):
            return NotImplemented
        return object, (), inside

    def _inside_code(self, thing: Any) -> Any:
        module = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
        if not self._is_users(module):
            return None
        if isinstance(thing, types.FunctionType):
            return sys.modules[module], thing.__closure__, thing.__defaults__, vars(thing)
        self.owners.append(thing)
        return sys.modules[module], isinstance(thing, type) and thing.__bases__, _variables(thing)

    def _is_users(self, name: str) -> bool:
        if name == "__main__":
            raise TiedError("they are defined in your program")
        package, file = str(name).partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if package in _OURS or not file:
            return False
        return package in self._packages or not file.startswith(_INSTALLED)


def _variables(owner: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(owner).items() if not name.startswith(("__", "_abc_")) or callable(each)}


def _is_global_generator(thing: Any) -> bool:
    """Each copy has its own state of those."""
    return thing is random.seed.__self__ or thing is np.random.mtrand._rand  # type: ignore[attr-defined]
