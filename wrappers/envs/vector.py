"""A simulator that is already batched: a Gymnasium `VectorEnv` or a Stable-Baselines3 `VecEnv`, of NumPy or torch."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from wrappers.actions import bounds
from wrappers.actions.mask_tracking import KEY, find_mask
from wrappers.envs._bounds import layout_of
from wrappers.envs.six_values import with_cost_in_info
from wrappers.errors import UsageError
from wrappers.observations.nesting import children, parts, row_of
from wrappers.timestep import replace_rows

_MOST_ROWS = 2**16  # as for --num-envs
_MODES = (
    "Set it to a gymnasium.vector.AutoresetMode: NEXT_STEP if a row that has ended spends its next step on the reset, "
    'SAME_STEP if it restarts at once and gives info["final_obs"], or DISABLED if it waits for '
    'reset(options={"reset_mask": rows}).'
)


def is_batch(env: Any) -> bool:
    is_vec_env = any(base.__module__.endswith("vec_env.base_vec_env") for base in type(env).__mro__)
    return is_vec_env or isinstance(env, VectorEnv)


class Simulator(VectorEnv):
    """The user's batch, `given`, with its rows checked and all of it in NumPy.

    Each value in an `info` has a row for each environment, and any mask is there, wherever it came from.
    """

    def __init__(self, given: Any) -> None:
        self.given, self._envs = given, given if isinstance(given, VectorEnv) else _FromVecEnv(given)
        for name in "num_envs", "single_observation_space", "single_action_space":
            if not hasattr(self._envs, name):
                raise UsageError(
                    f"The batch has no {name}. Set num_envs to its number of rows, and single_observation_space and "
                    "single_action_space to the spaces of one row."
                )
            setattr(self, name, getattr(self._envs, name))
        self.num_envs = int(self.num_envs)  # a checkpoint cannot hold NumPy's
        if not 1 <= self.num_envs <= _MOST_ROWS:
            raise UsageError(f"The batch has {self.num_envs:,} rows. Give it from 1 to {_MOST_ROWS:,}.")
        for kind in "observation", "action":
            _require_batched(self._envs, kind)
        mode: Any = self._envs.metadata.get("autoreset_mode")
        if mode not in [*AutoresetMode, *(each.value for each in AutoresetMode)]:
            said = "missing" if mode is None else repr(mode)
            raise UsageError(f'The batch\'s autoreset mode is unknown: metadata["autoreset_mode"] is {said}. {_MODES}')
        self.metadata = {**self._envs.metadata, "autoreset_mode": AutoresetMode(mode)}
        self.layout = layout_of(self.single_action_space)
        self._ask_for_masks: Any = _mask_method(self._envs)
        self._as_given: Callable[[np.ndarray], Any] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        try:
            result = self._envs.reset(seed=seed, **{"options": options} if options else {})
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            raise UsageError(f"{error}. Gymnasium needs reset(self, *, seed=None, options=None).") from None
        observation, info = _unpacked(result, "reset", "observations", "info")
        if hasattr(first := next(iter(optree.tree_leaves(observation)), None), "new_tensor"):
            import torch

            self._as_given = functools.partial(torch.as_tensor, device=first.device)  # type: ignore[union-attr]
        return self._seen(observation, info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self._envs.step(optree.tree_map(self._as_given, actions) if self._as_given else actions)
        names = "observations", "rewards", "terminated", "truncated", "info"
        observation, reward, terminated, truncated, info = _unpacked(with_cost_in_info(result), "step", *names)
        terminated, truncated = (
            self._rows(name, np.full(self.num_envs, flags) if isinstance(flags, bool) else flags).astype(bool)
            for name, flags in (("terminated", terminated), ("truncated", truncated))
        )
        observation, by_row = self._seen(observation, info)
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP and (ended := terminated | truncated).any():
            # Without a final_info, the numbers in `info` tell of the step that was taken.
            by_row.setdefault("final_info", {key: by_row[key] for key in by_row.keys() - {KEY, bounds.KEY}})
            if len(result) == 6:
                by_row["final_info"] |= {"cost": by_row["cost"], "_cost": ended}
            by_row["final_obs"] = self._finals(observation, info, np.flatnonzero(ended))
        return observation, self._rows("reward", reward).astype(float), terminated, truncated, by_row

    def render(self) -> Any:
        return self._envs.render()

    def close_extras(self) -> None:
        self._envs.close()

    def masks(self, observation: Any, info: Mapping[str, Any]) -> np.ndarray | None:
        """An array with each row's mask, in whatever form it has, and None or zeros for a row that gave none."""
        masks = find_mask(observation, info) if self.layout.choice_sizes else None
        if masks is None:
            return None
        masks = self._mask_rows(masks)
        return np.where(info.get(f"_{KEY}", True), masks, np.array(None)) if masks.dtype == object else masks

    def _seen(self, observation: Any, info: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self._observations(self.single_observation_space, observation), self._by_row(info)
        asks = self._ask_for_masks and find_mask(observation, info, inner=False) is None
        if asks and (masks := self._ask_for_masks()) is not None:
            masks, starts = self._mask_rows(masks), self.layout.columns.starts
            is_flat = masks.shape[1:] == (sum(self.layout.choice_sizes),) and len(starts) > 1
            info[KEY] = self._mask_rows(tuple(np.split(masks, starts[1:], axis=1))) if is_flat else masks
        return observation, info

    def _observations(self, space: Any, batch: Any, path: str = "") -> Any:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            try:
                found = {key: (child, batch[key], name) for key, (name, child) in children(space, path=path).items()}
            except (LookupError, TypeError):
                raise UsageError(
                    f"The batch's {path or 'observation'} is {batch!r:.100}, which does not match {space!s:.200}. "
                    "Nest it as that space is, with an array of all rows in the place of each part."
                ) from None
            inner = {key: self._observations(*each) for key, each in found.items()}
            return inner if isinstance(space, spaces.Dict) else tuple(inner.values())
        return batch if space.shape is None else self._rows(path or "observation", batch, space.shape)

    def _rows(self, name: str, value: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
        array, wanted = _array(value), (self.num_envs, *shape)
        if array.dtype == object or [n for n in array.shape if n != 1] != [n for n in wanted if n != 1]:
            found = f"is {value!r:.100}" if array.dtype == object else f"has shape {array.shape}"
            raise UsageError(
                f"The batch's rows do not match its spaces: its {name} {found}, and {self.num_envs} rows need the "
                f"shape {wanted}. Correct that value, num_envs, or the space of one row."
            )
        return array.reshape(wanted)

    def _by_row(self, info: Any) -> dict[str, Any]:
        """One value for the whole batch goes to every row. One of any other length is left out."""
        rows: dict[str, Any] = {}
        for key, value in (info if isinstance(info, Mapping) else _merged(info)).items():
            if key == KEY and value is not None:
                rows[key] = self._mask_rows(value)
            elif key == bounds.KEY and value is not None:
                rows[key] = self._bound_rows(optree.tree_map(_array, value))
            elif isinstance(value, Mapping) or key == "final_info":
                rows[key] = self._by_row(value)
            elif key != "final_obs" and (array := _array(value)).shape[:1] in ((), (self.num_envs,)):
                rows[key] = array if array.ndim else np.full(self.num_envs, array)
        return rows

    def _mask_rows(self, masks: Any) -> np.ndarray:
        sizes, count = self.layout.choice_sizes, self.num_envs
        if isinstance(masks, Mapping | tuple):
            masks = optree.tree_map(_array, masks)  # type: ignore[arg-type]
            is_rows = isinstance(masks, tuple) and [np.shape(each) for each in masks] == [(count, n) for n in sizes]
            if is_rows and sum(sizes) != self.layout.num_choices:  # or they could be taken for combinations
                return np.concatenate(masks, axis=1)
            with contextlib.suppress(IndexError):
                return _objects([row_of(masks, index) for index in range(count)])
        elif len(array := np.atleast_1d(_array(masks))) == count and (array.ndim > 1 or array.dtype == object):
            return array
        raise UsageError(f"The batch's action mask is {masks!r:.100}. Give one for each of its {count} rows.")

    def _bound_rows(self, given: Any) -> np.ndarray:
        try:
            return _objects([bounds.row_of(given, index) for index in range(self.num_envs)])
        except IndexError:
            raise UsageError(
                f"The batch's action bounds are {given!r:.100}. Give a low and a high for each of its rows."
            ) from None

    def _finals(self, observation: Any, info: Any, ended: np.ndarray) -> np.ndarray:
        """The last observations come one by one, or as a whole batch."""
        info, space = info if isinstance(info, Mapping) else _merged(info), self.single_observation_space
        given, finals = info.get("final_obs", info.get("final_observation")), np.full(self.num_envs, None)
        if isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
            finals = _objects(given) if len(given) == self.num_envs else finals
        elif given is not None:
            batch = self._observations(space, given, "final_obs")
            finals[ended] = _objects([row_of(batch, index, space) for index in ended])
        if any(each is None for each in finals[ended]):
            raise UsageError(
                "A row of the batch ended and restarted without its last observation. Give that in "
                'info["final_obs"][row], or from a VecEnv in infos[row]["terminal_observation"]. If the row has not '
                'restarted, correct metadata["autoreset_mode"].'
            )
        finals[ended] = _objects([optree.tree_map(_array, each) for each in finals[ended]])
        try:
            replace_rows(space, observation, np.arange(self.num_envs) == ended[0], [finals[ended[0]]])
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                f"The batch's rows do not match its spaces: a last observation is {finals[ended[0]]!r:.100}. "
                f"Give one of {space!s:.200}."
            ) from None
        return finals


class _FromVecEnv(VectorEnv):
    """Stable-Baselines3 restarts a row at once, and keeps the `info` of that reset apart."""

    def __init__(self, venv: Any) -> None:
        self.venv, self.num_envs, self.metadata = venv, venv.num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.venv.seed(seed)
        return self.venv.reset(), self._reset_infos()

    def step(self, actions: Any) -> Any:
        if not isinstance(actions, np.ndarray):  # its own classes give actions[row] to each environment
            actions = [row_of(actions, row, self.single_action_space) for row in range(self.num_envs)]
        observation, reward, done, infos = self.venv.step(actions)
        if not np.size(done) == len(infos) == self.num_envs:
            raise UsageError(f"The VecEnv has {self.num_envs} rows. Give as many dones, and as many infos.")
        infos, done = list(infos), np.asarray(done, bool).ravel()
        truncated = done & [info.get("TimeLimit.truncated", False) for info in infos]
        for row in np.flatnonzero(done).tolist():
            final = {"final_obs": infos[row].get("terminal_observation"), "final_info": infos[row]}
            infos[row] = self._reset_infos()[row] | final
        return observation, reward, done & ~truncated, truncated, infos

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self) -> None:
        self.venv.close()

    def _reset_infos(self) -> Sequence[dict[str, Any]]:
        return getattr(self.venv.unwrapped, "reset_infos", [{}] * self.num_envs)


def _require_batched(envs: VectorEnv, kind: str) -> None:
    """The batch need not declare a space for all its rows. Many give that of one row in its place."""
    declared, single, count = getattr(envs, f"{kind}_space", None), getattr(envs, f"single_{kind}_space"), envs.num_envs
    if not isinstance(declared, spaces.Space) or not all(part.shape is not None for _, part in parts(single)):
        return
    found, of_one = ({name: part.shape for name, part in parts(space, kind)} for space in (declared, single))
    looks_batched = count > 1 and all(shape[:1] == (count,) for shape in of_one.values())
    if found != {name: (count, *shape) for name, shape in of_one.items()} and (found != of_one or looks_batched):
        raise UsageError(
            f"The batch's rows do not match its spaces: it has {count} rows, a single_{kind}_space of the shapes "
            f"{of_one!s:.100}, and an {kind}_space of the shapes {found!s:.100}. Make the first that of one row, and "
            f"the second gymnasium.vector.utils.batch_space(single_{kind}_space, num_envs)."
        )


def _mask_method(envs: Any) -> Callable[[], Any] | None:
    """The batch's own `action_masks`, or that of each environment in it."""
    is_vec_env = isinstance(envs, _FromVecEnv)
    bare = envs.venv.unwrapped if is_vec_env else envs.unwrapped
    if callable(getattr(bare, "action_masks", None)):
        return bare.action_masks
    if isinstance(bare, SyncVectorEnv | AsyncVectorEnv) and all(bare.call("has_wrapper_attr", "action_masks")):
        return lambda: list(bare.call("action_masks"))
    with contextlib.suppress(NotImplementedError):
        if is_vec_env and bare.has_attr("action_masks"):
            return functools.partial(_ask_each, bare)
    return None


def _ask_each(venv: Any) -> list[Any] | None:
    """A VecEnv that is written for arrays often has stubs for `get_attr` and `env_method`."""
    with contextlib.suppress(NotImplementedError):
        if (masks := venv.env_method("action_masks")) is not None and any(each is not None for each in masks):
            return masks
    return None


def _unpacked(result: Any, method: str, *names: str) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == len(names)):
        raise UsageError(f"The batch's {method} returned {result!r:.100}. Make it return ({', '.join(names)}).")
    return result


def _merged(infos: Sequence[Any]) -> dict[str, Any]:
    """An `info` for each row, or None, as Gymnasium's one dict."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info or ()):
        merged[key] = _objects([info.get(key) if info else None for info in infos])
        merged[f"_{key}"] = np.array([value is not None for value in merged[key]])
    return merged


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError, RuntimeError):  # a ragged list, or one of tensors
        return _objects(value)


def _objects(values: Any) -> np.ndarray:
    return np.fromiter(values, object, len(values))
