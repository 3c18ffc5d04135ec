"""Between PettingZoo's dicts, which hold the agents that are there, and a team's tuples, which hold them all."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from wrappers.actions import ActionLayout, bounds
from wrappers.actions.mask_tracking import KEY, CombinationsError, checked_mask, find_mask
from wrappers.envs._bounds import layout_of
from wrappers.errors import UsageError, listed


class Roster:
    """The agents, in the order of the team's two `Tuple` spaces. It needs no environment.

    `ids` are those that a run can save: whole numbers, and the others as text. Agents are matched by their text.
    """

    def __init__(self, agents: Sequence[Any], observation_space: Any, action_space: Any) -> None:
        self.ids = [each if type(each) is int else str(each) for each in agents]
        self.names, self._seen, self._done = list(map(str, agents)), observation_space, action_space
        self._places = {name: place for place, name in enumerate(self.names)}

    def observation(self, observations: Mapping[Any, Any]) -> tuple[dict[str, Any], ...]:
        given = self._in_order(observations)
        if observations and all(each is None for each in given):
            strangers = listed(list(map(str, observations)))
            raise UsageError(f"None of {strangers} is one of the agents. Give observations by {listed(self.names)}.")
        return tuple(
            {"own": blank(space["own"]) if own is None else own, "present": np.array([own is not None], np.float32)}
            for own, space in zip(given, self._seen, strict=True)
        )

    def info(self, observations: Mapping[Any, Any], infos: Any, known: Iterable[str] = ()) -> dict[str, Any]:
        """The team's mask and bounds, if any agent gives its own, or the key is `known` to be due."""
        seen = self._in_order(observations)
        said = [None if own is None else info for own, info in zip(seen, self._in_order(infos or {}), strict=True)]
        masks, limits = list(map(find_mask, seen, said)), [(each or {}).get(bounds.KEY) for each in said]
        info: dict[str, Any] = {}
        if KEY in known or any(each is not None for each in masks):
            rows = map(_mask_rows, self.names, self._layouts, masks, [own is not None for own in seen])
            info[KEY] = tuple(itertools.chain.from_iterable(rows))
        if bounds.KEY in known or any(each is not None for each in limits):
            given = ({bounds.KEY: {} if each is None else each} for each in limits)
            info[bounds.KEY] = tuple(np.hstack(list(map(bounds.ActionBounds.read, self._readers, given))))
        return info

    def by_agent(self, parts: Sequence[Any], agents: Iterable[Any]) -> dict[Any, Any]:
        return {agent: parts[self._places[str(agent)]] for agent in agents if str(agent) in self._places}

    def shown(self, observation: Sequence[Any], allowed: np.ndarray | None, limits: np.ndarray | None) -> Any:
        """For a rule: the observations and the infos of the agents that are there. Each one's mask is one array."""
        infos: list[dict[str, Any]] = [{} for _ in self.names]
        for info, layout, reader in zip(infos, self._layouts, self._readers, strict=True):
            if allowed is not None:
                info[KEY], allowed = np.split(allowed, [sum(layout.choice_sizes)])
            if limits is not None:
                own, limits = np.hsplit(limits, [layout.num_slots])
                info[bounds.KEY] = reader.as_info(own, by_name=True)
        there = [name for name, part in zip(self.ids, observation, strict=True) if part["present"][0]]
        return self.by_agent([part["own"] for part in observation], there), self.by_agent(infos, there)

    def action(self, actions: Any, agents: Mapping[Any, Any]) -> tuple[Any, ...]:
        """A rule's, for the `agents` that it was shown."""
        if not isinstance(actions, Mapping) or agents.keys() - actions.keys():
            raise ValueError("A team's rule gives a dict with an action for each agent that it is shown.")
        given = self._in_order({agent: actions[agent] for agent in agents})
        return tuple(blank(space) if own is None else own for own, space in zip(given, self._done, strict=True))

    def _in_order(self, values: Mapping[Any, Any]) -> list[Any]:
        by_name = {str(agent): value for agent, value in values.items()}
        return [by_name.get(name) for name in self.names]

    @cached_property
    def _layouts(self) -> list[ActionLayout]:
        return list(map(layout_of, self._done))

    @cached_property
    def _readers(self) -> list[bounds.ActionBounds]:
        return list(map(bounds.ActionBounds, self._layouts))


def blank(space: Any) -> Any:
    """What stands for an agent that is absent: the first value of each choice, and numbers as near 0 as they may be."""
    if isinstance(space, spaces.Dict):
        return {key: blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank, space))
    if isinstance(space, spaces.OneOf):
        return np.int64(0), blank(space[0])
    if isinstance(space, spaces.Sequence):
        return space.sample(mask=(0, None))
    if isinstance(space, spaces.Box):
        return np.asarray(np.clip(0, space.low, space.high), space.dtype)
    return np.zeros(space.shape, space.dtype) + getattr(space, "start", 0)


def _mask_rows(name: str, layout: ActionLayout, mask: Any, is_there: bool) -> list[np.ndarray]:
    """An absent agent has one value of each choice. So has one whose mask is all 0, as in Gymnasium's `sample`."""
    sizes = layout.choice_sizes
    if not sizes or not is_there or (isinstance(mask, np.ndarray | list) and _is_zeros(mask, sum(sizes))):
        return [np.arange(size) == 0 for size in sizes]
    try:
        flags = np.ones(sum(sizes), bool) if mask is None else checked_mask(layout, mask, f" of {name}", joint=False)
    except CombinationsError:
        raise UsageError(
            f"The action mask of {name} forbids combinations of its choices, and a team's masks have a row for each "
            "choice. Merge the choices that restrict each other into one Discrete, whose mask is mask.ravel()."
        ) from None
    return np.split(flags, layout.columns.starts[1:])


def _is_zeros(mask: Any, size: int) -> bool:
    return len(mask) == size and all(np.ndim(flag) == 0 and not flag for flag in mask)
