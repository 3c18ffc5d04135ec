"""A picture of a learned space of actions, coloured by what the actions do."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_NUMBERED = 16


def plot_embedding(
    rows: Tensor, choice: Tensor, code: Tensor, change: Tensor, output: str | Path | None = None
) -> "Figure":
    """Draw the choices' embeddings `rows` [K, E], and B actions with their `choice` [B] and latent `code` [B, Z].

    The colour is the first principal component of `change` [B, S], the change of state that followed each action.
    """
    from wrappers.training.plot.figures import Picture

    table, choices, codes, changes = (each.detach().cpu().numpy() for each in (rows, choice, code, change))
    effect = principal_components(changes)[0][:, 0]
    counts = np.bincount(choices, minlength=len(table))
    mean_effect = np.bincount(choices, effect, len(table)) / np.where(counts, counts, np.nan)
    low, high = np.percentile(effect, [2, 98])
    colours = {"cmap": "viridis", "vmin": low, "vmax": high}

    picture = Picture(1, 2, fit=False)
    left, right = picture.panels[0]
    few = len(table) <= _MAX_NUMBERED
    points, left_shares = principal_components(table)
    left.scatter(*points.T, s=120 if few else 25, facecolors="none", edgecolors="grey", linewidths=0.5)
    left.scatter(*points.T, s=120 if few else 25, c=mean_effect, **colours)  # one that was never made stays hollow
    for index, point in enumerate(points if few else []):
        left.annotate(str(index), point, xytext=(7, 5), textcoords="offset points")
    points, right_shares = principal_components(np.hstack([table[choices], codes]))
    dots = right.scatter(*points.T, s=6, c=effect, linewidths=0, **colours)
    for index in np.flatnonzero(counts).tolist() if few else []:
        box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": "grey", "alpha": 0.85}
        right.text(*np.median(points[choices == index], axis=0), str(index), ha="center", va="center", bbox=box)
    for axes, title, (first, second) in (
        (left, f"The {len(table):,} choices: embedding", left_shares),
        (right, f"{len(choices):,} actions: embedding and code", right_shares),
    ):
        axes.set(title=title, xlabel=f"First component ({first:.0%} of variance)", ylabel=f"Second ({second:.0%})")
        axes.margins(0.1)
        axes.locator_params(nbins=5)
        axes.set_axisbelow(True)
    picture.colorbar(dots, ax=right, fraction=0.2, label="Change of state, first component")
    if output is not None:
        picture.save(output)
    return picture


def principal_components(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points [N, D] along their two directions of most variance [N, 2], and the share of it that each holds.

    >>> flat, shares = principal_components(np.array([[0.0, 0, 5], [3, 4, 5]]))
    >>> abs(flat).round(6).tolist(), shares.round(6).tolist()
    ([[2.5, 0.0], [2.5, 0.0]], [1.0, 0.0])
    """
    left, sizes, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    flat = np.pad(left * sizes, ((0, 0), (0, 1)))[:, :2]  # a single direction gets a second, of zeros
    return flat, np.square(flat).sum(axis=0) / (np.square(sizes).sum() or 1)
