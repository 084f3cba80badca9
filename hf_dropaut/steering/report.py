"""What a user is told about a steered run."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ..errors import first_few
from ..layers import LevelDropout
from .controller import Controller, Reading
from .rule import SHORT_RUN


def label(layer: LevelDropout) -> str:
    return f"{layer.kind} (LoRA input)" if layer.site and layer.site.place == "lora" else layer.kind


def by_kind(layers: Sequence[LevelDropout]) -> dict[str, list[LevelDropout]]:
    return {name: [layer for layer in layers if label(layer) == name] for name in dict.fromkeys(map(label, layers))}


def rates_by_kind(layers: Sequence[LevelDropout]) -> dict[str, float]:
    kinds = dict.fromkeys(layer.kind for layer in layers)
    return {kind: fmean(layer.rate for layer in layers if layer.kind == kind) for kind in kinds}


def opening(controller: Controller, source: str) -> str:
    counts = ", ".join(f"{name} at {_sites(len(group))}" for name, group in by_kind(controller.layers).items())
    absent = ", ".join(by_kind(controller.left_out))
    note = f" Under {SHORT_RUN} steps, {absent} dropout is used only if kinds= names it." if absent else ""
    return f"hf_dropaut: steering dropout ({counts}) by {source}.{note}"


def closing(history: Sequence[Reading], idle: Sequence[LevelDropout]) -> str:
    if not history:
        return "hf_dropaut: the run ended before the first update, so nothing was steered." + _idle(idle)
    last, peak = history[-1], max(history, key=lambda reading: reading.strength or 0)
    if peak.strength:
        start = next(reading.step for reading in history if reading.strength)
        course = f"the strength rose from step {start}, peaked at {peak.strength:.2f} and ended at {last.strength:.2f}"
    else:
        course = "the strength stayed at 0" + ("" if last.held_out_loss is None else ", since no overfitting was seen")
    held_out = "" if last.held_out_loss is None else f", held-out {last.held_out_loss:.3f}"
    return f"hf_dropaut: in {last.step} steps {course}. Last losses: training {last.loss:.3f}{held_out}.{_idle(idle)}"


def table(layers: Sequence[LevelDropout], idle: Sequence[LevelDropout], strength: float, source: str) -> str:
    lines = [f"Strength {strength:.2f}, by {source}.", f"{'kind':<22}{'sites':>6}{'rate':>8}{'top':>8}"]
    for name, group in by_kind(layers).items():
        rate, top = (
            fmean(layer.clamped(strength * layer.max_rate) for layer in group),
            fmean(layer.max_rate for layer in group),
        )
        lines.append(f"{name:<22}{len(group):>6}{rate:>8.3f}{top:>8.2f}")
    return "\n".join([*lines, _idle(idle).strip()]).strip()


def plot(history: Sequence[Reading], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, steps = Figure(figsize=(7.5, 5), dpi=100, layout="constrained"), [reading.step for reading in history]
    losses, strength = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    losses.plot(steps, [reading.loss for reading in history], label="training, with dropout")
    if any(reading.held_out_loss is not None for reading in history):
        losses.plot(steps, [reading.held_out_loss for reading in history], label="held-out batch, used for steering")
    losses.set(ylabel="loss")
    losses.legend(frameon=False)
    strength.plot(steps, [reading.strength for reading in history], color="black")
    strength.set(xlabel="step", ylabel="strength", ylim=(-0.03, 1.03))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _sites(count: int) -> str:
    return f"{count} site" + "s" * (count != 1)


def _idle(idle: Sequence[LevelDropout]) -> str:
    names = first_few([layer.site.name for layer in idle], 3)
    return f" Never ran, and not counted: {names}." if idle else ""
