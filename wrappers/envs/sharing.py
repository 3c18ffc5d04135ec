"""What copies of an environment have in common, such as the variables of their modules and classes.

A pickler finds it, as it reaches all that an object holds, and refuses what belongs to one process: a file, a socket, a
thread, a lock or a pointer. The bytes are never loaded.
"""

import collections
import functools
import gc
import hashlib
import pickle
import random
import sys
import sysconfig
import types
import weakref
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_OURS = {"algos", "gymnasium", "wrappers"}
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator
_HOLDERS = types.GeneratorType, types.CellType, types.MappingProxyType, property, staticmethod, classmethod
_OPAQUE = types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType, functools.cached_property, weakref.ref
_CONTAINERS = list, dict, set, collections.deque, collections.defaultdict, collections.Counter


class TiedError(Exception):
    """Why copies must stay in one process."""


class Shared:
    """All that the first copy and the last both reach. It raises if that shows that they cannot be parted."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self._ends, self._packages = (envs[0], envs[-1]), set[str]()
        layer: Any = envs[0]
        while isinstance(layer, gym.Env):
            self._packages.add(type(layer).__module__.partition(".")[0])
            layer = vars(layer).get("env")
        self._things = self._find()
        self._digest = self._census(self._things).digest.digest()

    def require_unchanged(self) -> None:
        if self._census(self._things).digest.digest() != self._digest:
            raise TiedError("they change something that they share")
        self._find()  # they may have opened something since

    def _find(self) -> list[Any]:
        spec = self._ends[0].unwrapped.spec
        source = sys.modules.get(str(spec and spec.entry_point).partition(":")[0])  # that of a registered factory
        one, other = (self._census([env, source]).memo.copy() for env in self._ends)
        things = [thing for key, (_, thing) in one.items() if key in other]
        if any(isinstance(thing, _GENERATORS) and not _is_global_generator(thing) for thing in things):
            raise TiedError("they share a random generator")
        return things

    def _census(self, root: Any) -> Any:
        try:
            (census := _Census(self._packages)).dump(root)
        except TiedError:
            raise
        except Exception as error:
            raise TiedError(f"they hold more than data ({error!s:.100})") from None
        return census


class _Census(pickle.Pickler):
    """It enters the modules, classes and functions of the user, and those of the installed `packages`."""

    def __init__(self, packages: set[str]) -> None:
        self._packages, self.digest = packages, (digest := hashlib.sha1(usedforsecurity=False))
        file = types.SimpleNamespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
        super().__init__(file, protocol=5)  # which hands over large arrays without a copy

    def reducer_override(self, thing: Any) -> Any:
        inside: Any = None
        if isinstance(thing, types.ModuleType):
            inside = self._is_users(thing.__name__) and _variables(thing)
        elif isinstance(thing, type) and thing is not object:
            if self._is_users(thing.__module__):
                inside = sys.modules[thing.__module__], thing.__bases__, _variables(thing)
        elif isinstance(thing, types.FunctionType):
            if self._is_users(thing.__module__):
                inside = sys.modules[thing.__module__], thing.__closure__, thing.__defaults__
        elif isinstance(thing, gym.Env):  # whose own pickle may leave out just what matters
            inside = type(thing), vars(thing)
        elif isinstance(thing, _HOLDERS):
            inside = gc.get_referents(thing)
        elif not (isinstance(thing, _OPAQUE) or _is_global_generator(thing)):
            return NotImplemented
        return object, (), inside

    def _is_users(self, name: str) -> bool:
        if name == "__main__":
            raise TiedError("they are defined in your program")
        package, file = str(name).partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if package in _OURS or not file:
            return False
        return package in self._packages or not file.startswith(_INSTALLED)


def _variables(owner: Any) -> dict[str, Any]:
    named = {name: each for name, each in vars(owner).items() if not name.startswith(("__", "_abc_")) or callable(each)}
    for name, each in named.items():
        if type(each) in _CONTAINERS and not each and name != "metadata" and not name.startswith("_"):
            raise TiedError(f"they may yet fill {owner.__name__}.{name}")
    return named


def _is_global_generator(thing: Any) -> bool:
    """Each copy has its own state of those."""
    return thing is random.seed.__self__ or thing is np.random.mtrand._rand  # type: ignore[attr-defined]
