"""`--log-info`: what the values under some keys of `info` come to over an episode."""

from collections.abc import Mapping, Sequence

import numpy as np

from wrappers.errors import UsageError


def logged_names(keys: Sequence[str]) -> list[str]:
    """The columns of `InfoTotals.of`.

    >>> logged_names(["energy"])
    ['energy_sum', 'energy_mean', 'energy_last']
    """
    return [f"{key}_{kind}" for key in keys for kind in ("sum", "mean", "last")]


def logged_means(columns: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Each column's mean over the episodes that have a value."""
    return {name: float(np.nanmean(column)) for name, column in columns.items() if not np.isnan(column).all()}


def require_finite_costs(info: Mapping[str, np.ndarray], keys: Sequence[str]) -> None:
    """A step reports a NaN as infinite. Left out of a total, it would make a limit look kept."""
    for key in keys:
        if np.isinf(info[key]).any():
            raise UsageError(f"--limit: info[{key!r}] was NaN or infinite. Make it a number there, or 0 for no cost.")


class InfoTotals:
    """Follows the episodes under way. A step that lacks a value, or whose value is not finite, does not count."""

    def __init__(self, copies: int, keys: Sequence[str]) -> None:
        self._keys, self._last = keys, np.full((copies, len(keys)), np.nan)
        self._sums, self._counts = np.zeros((2, copies, len(keys)))

    def add(self, info: Mapping[str, np.ndarray]) -> None:
        values = np.array([info[key] for key in self._keys]).T
        came = np.isfinite(values)
        self._sums[came] += values[came]
        self._counts += came
        self._last[came] = values[came]

    def of(self, copies: np.ndarray) -> np.ndarray:
        """A row for each of these copies, with each key's sum, mean and last value so far."""
        sums, counts = self._sums[copies], self._counts[copies]
        means = sums / np.where(counts, counts, np.nan)
        return np.stack([sums, means, self._last[copies]], axis=2).reshape(len(sums), 3 * len(self._keys))

    def clear(self, copies: np.ndarray) -> None:
        self._sums[copies], self._counts[copies], self._last[copies] = 0, 0, np.nan
