"""The plots of a run, after the figures in the two papers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

from .rates import by_kind

LOSS = "plots/loss.png"
RELIABILITY = "plots/reliability.png"
RATES = "plots/rates.png"
UNIT_RATES = "plots/unit_rates.png"
ACTIVATIONS = "plots/activations.png"
SCALES = "plots/scale_vectors.png"
KEPT_WORDS = "plots/kept_words.png"
KEPT_PATCHES = "plots/kept_patches.png"
PLOTS = {
    KEPT_WORDS: "How many blocks computed each token of a made-up review",
    KEPT_PATCHES: "The patches that each block computed, of a public photograph",
    LOSS: "Training and validation loss",
    RELIABILITY: "How often a prediction is right, by its confidence, on test examples",
    RATES: "Drop rate of each kind of dropout during training",
    UNIT_RATES: "Spread of the units' drop rates, on validation examples",
    ACTIVATIONS: "Mean activation of each unit, on validation examples",
    SCALES: "Entries of the scale vectors",
}
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
RELIABILITY_BINS = 10
_LOSS_POINTS = 100
_VISIBLE = 0.01  # rates that differ by less make a flat plot
_MOST_SITES = 16  # in the plot of units' rates


def draw_plots(
    folder: Path,
    history: Mapping[str, Any],
    unit_rates: Mapping[str, Tensor],
    activations: Mapping[str, Tensor],
    vectors: Mapping[str, Tensor],
    reliability: Sequence[Mapping[str, float]] = (),
) -> None:
    """Draw each plot that has something to show. The three mappings hold one value per unit, by site."""
    rates_move = any(np.ptp(curves, axis=1).max() > _VISIBLE for curves in _rate_curves(history).values())
    differing = {site: rates.numpy() for site, rates in unit_rates.items() if np.ptp(rates.numpy()) > _VISIBLE}
    drops = any(rates.any() for rates in unit_rates.values())
    plots: tuple[tuple[str, Callable[[Any, Any], None], object], ...] = (
        (LOSS, _draw_loss, history if history.get("losses") else None),
        (RELIABILITY, _draw_reliability, reliability),
        (RATES, _draw_rates, history if rates_move else None),
        (UNIT_RATES, _draw_unit_rates, differing),
        (ACTIVATIONS, _draw_activations, activations if drops else None),
        (SCALES, _draw_scales, vectors),
    )
    for name, draw, values in plots:
        if values:
            with figure_axes(folder / name, PLOTS[name]) as axes:
                draw(axes, values)


@contextmanager
def figure_axes(path: Path, title: str) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(7.5, 4), dpi=100, layout="constrained")
        yield figure.add_subplot(title=title)
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path)


def _draw_loss(axes: Any, history: Mapping[str, Any]) -> None:
    points = np.array([(entry["step"], entry["loss"]) for entry in history["losses"]])
    smoothed = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _LOSS_POINTS))])
    _plot_finite(axes, smoothed, "-" if len(smoothed) > 1 else ".", "training (with any dropout and label smoothing)")
    if "log_loss" in history["best"]:
        validation = [(entry["step"], entry["log_loss"]) for entry in history["validation"]]
        _plot_finite(axes, validation, "o-", "validation (log-loss)")
    else:
        batches = [(entry["step"], entry.get("held_out_loss")) for entry in history["losses"]]
        _plot_finite(axes, batches, ".", "validation batches")
    axes.axvline(history["best"]["step"], color="grey", linestyle=":", label="chosen epoch")
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.figure.legend(loc="outside lower center", ncols=3, fontsize="small")


def _plot_finite(axes: Any, points: Any, style: str, label: str) -> None:
    """Plot (step, value) pairs. A series with no finite value gets no entry in the legend."""
    points = np.array(points, dtype=float).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if len(points):
        axes.plot(*points.T, style, markersize=4, label=label)


def _draw_reliability(axes: Any, bins: Sequence[Mapping[str, float]]) -> None:
    confidence, accuracy, count = np.array([(row["confidence"], row["accuracy"], row["examples"]) for row in bins]).T
    hits = np.round(accuracy * count)
    low, high = stats.beta.ppf([[0.025], [0.975]], hits + 0.5, count - hits + 0.5)  # Jeffreys' interval
    errors = np.maximum([accuracy - low, high - accuracy], 0)
    lefts = np.minimum(np.floor(confidence * RELIABILITY_BINS), RELIABILITY_BINS - 1) / RELIABILITY_BINS
    bar_style = {"align": "edge", "color": "0.88", "edgecolor": "white", "label": "share of the examples"}
    axes.bar(lefts, count / count.sum(), 1 / RELIABILITY_BINS, **bar_style)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="perfect calibration")
    axes.errorbar(confidence, accuracy, errors, fmt="o", capsize=3, clip_on=False, label="accuracy, with 95% interval")
    axes.set(xlabel="probability of the predicted class", ylabel="share", xlim=(lefts.min(), 1), ylim=(0, 1.04))
    axes.figure.legend(loc="outside lower center", ncols=3, fontsize="small")


def _rate_curves(history: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """For each kind of dropout that ever dropped anything, its rates as (sites, records)."""
    records = history.get("rates")
    if not records:
        return {}
    curves = {site: [record["sites"][site] for record in records] for site in records[0]["sites"]}
    return {kind: np.array(rates) for kind, rates in by_kind(curves).items() if np.any(rates)}


def _draw_rates(axes: Any, history: Mapping[str, Any]) -> None:
    steps = [record["step"] for record in history["rates"]]
    for (kind, rates), style in zip(_rate_curves(history).items(), cycle(("-", "--", "-.")), strict=False):
        sites = "" if len(rates) == 1 else f" (mean and range of {len(rates)} sites)"
        (line,) = axes.plot(steps, rates.mean(0), style, label=f"{kind} dropout{sites}")
        axes.fill_between(steps, rates.min(0), rates.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    axes.axvline(history["best"]["step"], color="grey", linestyle=":", label="chosen epoch")
    axes.set(xlabel="step", ylabel="drop rate", ylim=(0, None))
    axes.figure.legend(loc="outside lower center", ncols=2, fontsize="small")


def _draw_unit_rates(axes: Any, rates: Mapping[str, np.ndarray]) -> None:
    """The sites whose units differ most. The axis starts at 0, so that a small difference looks small."""
    widest = sorted(rates, key=lambda site: -np.ptp(rates[site]))[:_MOST_SITES]
    sites = [site for site in rates if site in widest]
    low, first, median, third, high = np.array([np.percentile(rates[site], range(0, 101, 25)) for site in sites]).T
    axes.hlines(sites, low, high, color="0.4", linewidth=1, label="all units")
    axes.hlines(sites, first, third, linewidth=8, label="the middle half")
    axes.plot(median, sites, "|", color="black", markersize=12, label="median")
    axes.set(xlabel="drop rate", xlim=(0, None), ylim=(len(sites) - 0.5, -0.5))
    axes.figure.legend(loc="outside lower center", ncols=3, fontsize="small")


def _draw_activations(axes: Any, activations: Mapping[str, Tensor]) -> None:
    values = np.concatenate([site.numpy() for site in activations.values()])
    axes.hist(values[np.isfinite(values)], bins=60, log=True)
    axes.set(xlabel="mean activation before dropout", ylabel="units, over all sites")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def _draw_scales(axes: Any, vectors: Mapping[str, Tensor]) -> None:
    entries = [vector.numpy() for vector in vectors.values()]
    top = max(2.0, *(float(vector.max()) for vector in entries))
    labels = list(vectors) if len(vectors) <= 8 else None
    colours = matplotlib.colormaps["viridis"](np.linspace(0.25 if len(entries) == 1 else 0, 0.8, len(entries)))
    axes.hist(entries, bins=40, range=(0, top), stacked=True, color=list(colours), label=labels)
    axes.axvline(1, color="grey", linestyle=":", label="uniform scaling")
    axes.set(xlabel="scale", ylabel="units")
    axes.legend()
