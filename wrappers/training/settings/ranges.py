"""Types for settings that carry their allowed range, and the check that enforces them."""

import dataclasses
import math
import numbers
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from wrappers.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Range:
    """The finite numbers from `low` to `high`, for use as in `gamma: Annotated[float, Range(0, 1)]`.

    >>> 0 in Range(0, 1), 0 in Range(0, 1, exclude_low=True)
    (True, False)
    """

    low: float = -math.inf
    high: float = math.inf
    exclude_low: bool = False

    def __contains__(self, value: float) -> bool:
        return (
            self.low <= value <= self.high and abs(value) != math.inf and not (self.exclude_low and value == self.low)
        )

    def __str__(self) -> str:
        limits = []
        if self.low > -math.inf:
            limits.append(f"{'above' if self.exclude_low else 'at least'} {self.low:,}")
        if self.high < math.inf:
            limits.append(f"at most {self.high:,}")
        return " and ".join(limits) or "finite"


Count = Annotated[int, Range(0, 10**12)]
PositiveCount = Annotated[int, Range(1, 10**12)]
BatchSize = Annotated[int, Range(1, 2**18)]
Width = Annotated[int, Range(1, 2**13)]
Finite = Annotated[float, Range()]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, exclude_low=True)]
Share = Annotated[float, Range(0, 1)]
PositiveShare = Annotated[float, Range(0, 1, exclude_low=True)]

_KINDS: dict[type, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    str: (str, "text"),
    dict: (dict, "a JSON object"),
}


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


def check_ranges(args: Any) -> None:
    """Refuse the first field of a dataclass whose value does not fit its annotation."""
    hints = get_type_hints(type(args), include_extras=True)
    for field in dataclasses.fields(args):
        check_range(field.name, getattr(args, field.name), hints[field.name])


def check_range(name: str, value: Any, hint: Any) -> None:
    if requirement := _unmet_requirement(value, hint):
        raise UsageError(f"{flag(name)} must be {requirement}, but is {value!r}.")


def _unmet_requirement(value: Any, hint: Any) -> str | None:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        if value is None and type(None) in parts:
            return None
        unmet = [_unmet_requirement(value, part) for part in parts if part is not type(None)]
        return unmet[0] if all(unmet) else None
    if origin is Literal:
        return None if value in parts else "one of " + ", ".join(map(str, parts))
    if origin is Annotated:
        unbounded = isinstance(value, float) and not math.isfinite(value)
        broken = (
            "finite" if unbounded else str(rule) for rule in parts[1:] if isinstance(rule, Range) and value not in rule
        )
        return _unmet_requirement(value, parts[0]) or next(broken, None)
    if origin is list:
        if not isinstance(value, list | tuple):
            return "a list"
        unmet = [_unmet_requirement(item, parts[0]) for item in value]
        return next((f"a list whose entries are each {each}" for each in unmet if each), None)
    kind, description = _KINDS.get(origin or hint, (object, ""))
    return None if isinstance(value, kind) else description
