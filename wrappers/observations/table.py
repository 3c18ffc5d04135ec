"""An observation as a table of U units by the V values of their choice, some or all of which are like things."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from wrappers.observations.parts import children_of, is_numbered, parts_of, rows_of
from wrappers.observations.sequences import padded_space

_MOST_EXTRAS = 3  # values such as "wait", which have no row
_FEW = 8  # a last axis up to this long may well list features, and have a row for each thing only by chance
_FEW_IN_A_ROW = 16  # the same within a row, which would be left with no features at all


class View(NamedTuple):
    """One way to read a part of the observation. A part whose shape fits several is read in all of them.

    `axes` says what its rows stand for: "U" for units, "T" for things, and "" if it is common. With "UT" or "TU", the
    part `inner` of each row has rows again. With "U" or "T" and a `width`, only that part of each row is read.
    """

    part: str
    axes: str
    inner: str = ""
    before: int = 0  # values without a row that come before the things
    after: int = 0
    width: int = 0  # if not 0, its rows are cut or repeated to this length, which they had in training


class Table:
    """Finds the views that fit a space, and the places that they read in the flat observation."""

    def __init__(self, space: spaces.Space, sequence_length: int) -> None:
        self._space, self._length = space, sequence_length
        self._nodes = self._nodes_of(space)

    def space_of(self, name: str) -> Any:
        return self._nodes[name][0]

    def plain_views(self, units: int, common: Container[str] = ()) -> list[View]:
        """With no things: each part is either the units' own, or common."""
        return [View(part.name, "U" * part.is_own) for part in parts_of(self._space, units, common=common)]

    def views(self, units: int, values: int) -> list[View]:
        """For units that each choose among `values`, which is 0 if they pick no thing. Stored plans keep this order."""
        # Parts with a row for each unit, and parts with a row for each thing.
        own = [view for view in self.plain_views(units) if view.axes == "U" and units > 1]
        things = [View(name, "T", "", before, after) for name, (before, after) in self._things_in(self._space, values)]
        own, things = self._outermost(own, things), self._outermost(things, own)

        # Inside such a row may be a row for each of the other kind. The rest of it is the unit's, or the thing's.
        pairs = [pair for view in own + things for pair in self._pairs(view, units, values)]
        rows = [each for view in own + things for each in self._fitted(view, own + things, pairs)]

        # Outside those parts, a Sequence's items may be units or things, and what is left is common.
        outside = [view.part for view in self._outermost([View(name, "") for name in self._nodes], own + things)]
        sequences = [name for name in outside if isinstance(self.space_of(name), spaces.Sequence)]
        items = [view for name in sequences for view in _item_views(name, units, values)]
        common = self._common(outside, rows, things, items_in_rows=max(units if units > 1 else 0, values))
        return rows + items + pairs + common

    def places(self, views: list[View], units: int, values: int) -> dict[str, np.ndarray]:
        """Of the `own` [U, n], `common` [n], `things` [V, n] and `pairs` [U, V, n] readings. -1 is a missing row."""
        shapes = {"own": (units,), "common": (), "things": (values,), "pairs": (units, values)}
        found = {kind: [np.empty((*shape, 0), int)] for kind, shape in shapes.items()}
        for view in views:
            places = self._nodes[view.part][1]
            if not view.axes:
                found["common"].append(_to_width(places, view.width))
                continue
            rows, is_sequence = self._rows(view.part), isinstance(self.space_of(view.part), spaces.Sequence)
            if len(view.axes) == 2:
                cells, is_queue = rows[:, self._columns(view)], isinstance(self._inner(view)[0], spaces.Sequence)
                cells = _to_values(cells.swapaxes(0, 1) if view.axes == "UT" else cells, view, values, not is_queue)
                found["pairs"].append(_to_rows(cells.swapaxes(0, 1), units, repeat=True))
                continue
            if view.width:
                space, columns = self._inner(view)
                is_queue = isinstance(space, spaces.Sequence)  # which fills from the front
                rows = rows[:, np.resize(columns, view.width) if is_queue else _to_width(columns, view.width)]
            else:  # what belongs to pairs is read there alone
                inner = [self._columns(pair).ravel() for pair in _pairs_in(view, views)]
                rows = np.delete(rows, np.concatenate([np.empty(0, int), *inner]), axis=1)
            if view.axes == "U":
                found["own"].append(_to_rows(rows, units, repeat=not is_sequence))
            else:
                found["things"].append(_to_values(rows, view, values, repeat=not is_sequence))
        return {kind: np.concatenate(parts, axis=-1) for kind, parts in found.items()}

    def _nodes_of(self, space: Any, name: str = "", start: int = 0) -> dict[str, tuple[Any, np.ndarray]]:
        """Every part, at any depth, with its places."""
        nodes: dict[str, tuple[Any, np.ndarray]] = {}
        end = start
        for path, child in children_of(space, name).items():
            nodes |= self._nodes_of(child, path, end)
            end += len(nodes[path][1])
        size = end - start if nodes else spaces.flatdim(padded_space(space, self._length))
        return {name: (space, np.arange(start, start + size))} | nodes

    def _rows(self, name: str) -> np.ndarray:
        space, places = self._nodes[name]
        return rows_of(_as_arrays(padded_space(space, self._length)), places)

    def _row_space(self, name: str) -> Any:
        space = _as_arrays(self.space_of(name))
        return next(iter(children_of(space).values())) if children_of(space) else spaces.Box(0, 1, space.shape[1:])

    def _inner(self, view: View) -> tuple[Any, np.ndarray]:
        return self._nodes_of(self._row_space(view.part))[view.inner]

    def _columns(self, pair: View) -> np.ndarray:
        """Where a pair's readings stand within a row of its part, [the other axis, n]."""
        space, places = self._inner(pair)
        return rows_of(padded_space(space, self._length), places)

    def _common(self, parts: list[str], rows: list[View], things: list[View], items_in_rows: int) -> list[View]:
        """Of these parts: the leaves that may be more than `rows`, and the items of a Sequence beyond its rows."""
        only_rows = np.zeros(len(self._nodes[""][1]), bool)  # for each place
        for view in rows:
            space, places = self._nodes[view.part]
            if view.axes == "U" or not self._may_be_features(space):
                only_rows[places] = True

        common, of_things = [], {view.part for view in things}
        for name in parts:
            space, places = self._nodes[name]
            if isinstance(space, spaces.Sequence):
                if width := self._rows(name)[items_in_rows:].size:
                    common.append(View(name, "", width=width))
            elif not children_of(space) and not only_rows[places].all():
                common.append(View(name, "", width=len(places) if name in of_things else 0))
        return common

    def _pairs(self, view: View, units: int, values: int) -> list[View]:
        """Whatever has a row for each thing inside a unit's row, its own queue included, or the other way round."""
        row = self._row_space(view.part)
        if view.axes == "T":
            parts = parts_of(row, units) if units > 1 else ()
            return [view._replace(axes="TU", inner=part.name) for part in parts if part.is_own]
        queues = [name for name, (space, _) in self._nodes_of(row).items() if isinstance(space, spaces.Sequence)]
        found = [*self._things_in(row, values), *((name, (k, 0)) for name in queues for k in (0, 1) if values)]
        return [View(view.part, "UT", name, *extras) for name, extras in found]

    def _things_in(self, space: Any, values: int) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each part with a row for every value but a few. Those few may come first or last."""
        for extras in range(min(max((values - 1) // 3, 1), _MOST_EXTRAS) + 1):
            for part in parts_of(_as_arrays(space), values - extras) if values - extras > 1 else ():
                if part.is_own:
                    yield from ((part.name, each) for each in dict.fromkeys([(0, extras), (extras, 0)]))

    def _may_be_features(self, space: Any, most: int = _FEW) -> bool:
        shape: Any = _as_arrays(space).shape or ()
        return isinstance(space, spaces.Sequence) or (len(shape) == 1 and shape[0] <= most)

    def _outermost(self, views: list[View], others: list[View]) -> list[View]:
        """What lies inside each unit's part, or each thing's, is read there, unless those parts may be features."""
        sure = [other.part for other in others if not _may_list_features(self.space_of(other.part))]
        return [view for view in views if not any(_lies_in(view.part, part) for part in sure)]

    def _fitted(self, view: View, views: list[View], pairs: list[View]) -> list[View]:
        """What may be rows or pairs only by chance is also read as features, at the width that it has now."""
        inside = [pair for pair in pairs if pair.part == view.part]
        has_rival = _may_list_features(self.space_of(view.part)) and any(_lies_in(v.part, view.part) for v in views)
        inner = {pair.inner: self._inner(pair) for pair in inside}
        unsure = [name for name, (space, _) in inner.items() if self._may_be_features(space, _FEW_IN_A_ROW)]
        if "" in unsure or (has_rival and not inside):
            return [view._replace(width=self._rows(view.part).shape[1])]
        features = [view._replace(inner=name, width=len(inner[name][1])) for name in unsure]
        return [view, *features] if _pairs_in(view, pairs) or not inside else features


def _item_views(sequence: str, units: int, values: int) -> Iterator[View]:
    """Its items as units, and as things, with and without a value such as "wait" before them."""
    if units > 1:
        yield View(sequence, "U")
    if values:
        yield from (View(sequence, "T", before=before) for before in (0, 1))


def _may_list_features(space: Any) -> bool:
    """As Dict(stock=…, price=…) does, which has an array for each of two units or things only by chance."""
    children = children_of(space).values()
    most = 3 if isinstance(space, spaces.Tuple) else 0 if is_numbered(space) else _FEW
    return 0 < len(children) <= most and not any(map(children_of, children))


def _lies_in(part: str, outer: str) -> bool:
    return part.startswith((f"{outer}.", f"{outer}[")) if outer else bool(part)


def _pairs_in(view: View, views: list[View]) -> list[View]:
    return [each for each in views if each.part == view.part and each.axes[:1] == view.axes and len(each.axes) == 2]


def _as_arrays(space: Any) -> Any:
    """With each one-hot code as a last axis, so that "at server 2" is a flag of that server."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_arrays(child)) for key, child in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_as_arrays, space))
    if isinstance(space, spaces.Discrete):
        return spaces.Box(0, 1, (int(space.n),))
    if isinstance(space, spaces.MultiDiscrete) and (space.nvec == space.nvec[:1]).all():
        same = space.nvec.min() == space.nvec.max()
        return spaces.Box(
            0, 1, (*space.shape, int(space.nvec.max())) if same else (len(space), int(space.nvec[0].sum()))
        )
    return space


def _to_width(places: np.ndarray, width: int) -> np.ndarray:
    """The last `width` entries of each row, going round if there are fewer."""
    return places[..., np.arange(-width, 0) % places.shape[-1]] if width else places


def _to_rows(rows: np.ndarray, count: int, repeat: bool) -> np.ndarray:
    """An axis that had the length by chance in training may have another now."""
    fitted = rows[np.arange(count) % len(rows)]
    if not repeat:
        fitted[len(rows) :] = -1
    return fitted


def _to_values(rows: np.ndarray, view: View, values: int, repeat: bool) -> np.ndarray:
    padding = [(view.before, view.after)] + [(0, 0)] * (rows.ndim - 1)
    return np.pad(_to_rows(rows, values - view.before - view.after, repeat), padding, constant_values=-1)
