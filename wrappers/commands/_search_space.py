"""The settings that `hybridrl tune` searches: each a list of values, or a range."""

import json
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from wrappers.commands._scripts import Script, as_json
from wrappers.errors import UsageError
from wrappers.training.settings.args import RunArgs, check_shared_settings
from wrappers.training.settings.file import by_setting, read_object

_FORMS = 'Give a list of values, as [0.9, 0.99], or a range, as {"low": 1e-4, "high": 1e-2, "log": true}.'
# The other shared settings say what the task is, how it is scored or where things go.
_SHARED_BUT_TUNABLE = {"num_envs", "total_timesteps"}


class SearchSpace:
    """Optuna draws a list's index. If the values are numbers, it knows which are neighbours."""

    def __init__(self, script: Script, entries: dict[str, Any]) -> None:
        self.entries, self._script = {}, script
        self.distributions: dict[str, BaseDistribution] = {}
        hints = get_type_hints(script.Args)
        for name, entry in as_json(entries).items():
            if name in get_type_hints(RunArgs) and name not in _SHARED_BUT_TUNABLE:
                raise UsageError(f"The search space has {name}, which must be the same in every trial. Take it out.")
            if isinstance(entry, list) and entry:
                is_ordered = all(map(_is_number, entry))
                self.entries[name], last = sorted(entry) if is_ordered else entry, len(entry) - 1
                indices = IntDistribution(0, last) if is_ordered else CategoricalDistribution(range(last + 1))
                self.distributions[name] = indices
            else:
                self.entries[name], self.distributions[name] = entry, _range(name, entry, hints[name])

    @classmethod
    def of(cls, script: Script, file: str | None) -> "SearchSpace":
        if file == "":
            raise UsageError("--search-space is empty. Name a JSON file, or leave it out for the script's own.")
        entries = read_object(file) if file else script.Args.search_space
        if not entries:
            raise UsageError(f"{file or script.name} has no search space. Give --search-space FILE with a setting.")
        return cls(script, by_setting(entries, script.settings, file or "The script's search space"))

    def require_fit(self, start: dict[str, Any], rehearse: bool = False) -> None:
        """Refuse a value, or the end of a range, that its setting cannot take.

        With `rehearse`, it must also pass the script's own checks. Those open the environments, so of ordered values
        only the ends are tried.
        """
        for name, entry in self.entries.items():
            values = entry if isinstance(entry, list) else [entry["low"], entry["high"]]
            for value in values:
                try:
                    check_shared_settings(self._script.Args(**start | {name: value}))
                    if rehearse and (value in (values[0], values[-1]) or not all(map(_is_number, values))):
                        self._script.rehearse(start | {name: value})
                except UsageError as error:
                    cure = f"Change its {name}, which has {json.dumps(value)}."
                    raise UsageError(f"The search space does not fit: {error} {cure}") from None

    def settings(self, params: dict[str, Any]) -> dict[str, Any]:
        """What Optuna drew, as settings. Three digits are all that tuning can tell apart, and they are easy to type."""
        settings = {}
        for name, value in params.items():
            if isinstance(entry := self.entries[name], list):
                value = entry[value]
            elif isinstance(value, float) and abs((short := float(f"{value:.3g}")) - value) < _step(entry):
                value = min(max(short, entry["low"]), entry["high"])
            settings[name] = value
        return settings

    def params(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The other way, for those of the settings that lie in the space."""
        params: dict[str, Any] = {}
        for name, entry in self.entries.items():
            value = settings[name]
            if isinstance(entry, list):
                params |= {name: entry.index(value)} if value in entry else {}
            elif _is_number(value) and entry["low"] <= value <= entry["high"]:
                params[name] = value
        return params

    def lines(self) -> Iterator[str]:
        for name, entry in self.entries.items():
            if isinstance(entry, list):
                yield f"  {name}: one of {', '.join(map(json.dumps, entry))}"
            else:
                yield f"  {name}: from {entry['low']:g} to {entry['high']:g}" + ", by factors" * entry.get("log", False)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _step(entry: dict[str, Any]) -> float:
    return (entry["high"] - entry["low"]) / 100


def _range(name: str, entry: Any, hint: Any) -> BaseDistribution:
    if not (isinstance(entry, dict) and {"low", "high"} <= entry.keys() <= {"low", "high", "log"}):
        raise UsageError(f"The search space has {json.dumps(entry)} for {name}. {_FORMS}")
    low, high, log = entry["low"], entry["high"], entry.get("log", False)
    if not (_is_number(low) and _is_number(high) and low < high and isinstance(log, bool) and (low > 0 or not log)):
        raise UsageError(f"The range of {name} needs numbers with low below high, and above 0 for log. {_FORMS}")
    kinds = {hint, *get_args(hint)}
    if float in kinds:
        return FloatDistribution(low, high, log)
    if int in kinds and low % 1 == high % 1 == 0:
        return IntDistribution(int(low), int(high), log)
    raise UsageError(f"{name} cannot range from {low} to {high}. Give it whole numbers, or a list of its values.")
