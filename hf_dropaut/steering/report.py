"""What a user is told about a steered run."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ..errors import first_few
from ..sites.site import Site
from .controller import Controller, Reading
from .dropout import SiteRate
from .rule import is_usable

NOT_PROOF = "One run cannot show whether steering helped. hf_dropaut.compare can."
IN_EVAL_MODE = "The model is in eval mode, so nothing is dropped. Call model.train() before training."
NOT_FINITE = "Most held-out losses are not finite, so overfitting cannot be seen. Look for NaN in the held-out data."


def by_kind(rates: Sequence[SiteRate]) -> dict[str, list[SiteRate]]:
    groups: dict[str, list[SiteRate]] = {}
    for site in rates:
        groups.setdefault(f"{site.kind} (LoRA input)" if site.is_lora else site.kind, []).append(site)
    return groups


def rates_by_kind(rates: Sequence[SiteRate]) -> dict[str, float]:
    kinds = dict.fromkeys(site.kind for site in rates)
    return {kind: fmean(site.rate for site in rates if site.kind == kind) for kind in kinds}


def plan(controller: Controller, rates: Sequence[SiteRate], source: str | None) -> str:
    """What steering is going to do, and why."""
    kinds = ", ".join(by_kind(rates))
    if controller.schedule is not None:
        return f"Dropout ({kinds}) follows a schedule."
    if not controller.is_allowed:
        return "This model is pretrained, so it keeps the dropout that it came with. kinds= asks for more."
    if controller.has_one_pass:
        return "No example is seen twice in this run, so the model keeps the dropout that it came with."
    if source is None:
        return "No examples could be set aside, so the model keeps the dropout that it came with. Pass held_out=."
    return f"Dropout ({kinds}) is steered by {source}. Scores on those data are validation figures, not a test."


def course(controller: Controller) -> str:
    """What the strength did."""
    history = controller.history
    if not history:
        return "The run ended before the first update, so nothing was steered."
    last = history[-1]
    peak = max(reading.strength or 0.0 for reading in history)
    if peak:
        start = next(reading.step for reading in history if reading.strength)
        path = f"rose from step {start}, peaked at {peak:.2f} and ended at {last.strength:.2f}."
    else:
        path = "stayed at 0" + _why_not_raised(controller)
    held_out = "" if last.held_out_loss is None else f", held-out {last.held_out_loss:.3f}"
    return f"In {last.step} steps the strength {path} Last losses: training {last.loss:.3f}{held_out}."


def is_mostly_not_finite(history: Sequence[Reading]) -> bool:
    losses = [reading.held_out_loss for reading in history if reading.held_out_loss is not None]
    return 2 * sum(map(is_usable, losses)) < len(losses)


def never_ran(idle: Sequence[Site]) -> str:
    return f"Never ran, and not counted: {first_few([site.name for site in idle], 3)}."


def table(rates: Sequence[SiteRate], strength: float) -> list[str]:
    lines = [f"Strength {strength:.2f}.", f"{'kind':<22}{'sites':>6}{'own':>8}{'rate':>8}{'max':>8}"]
    for name, group in by_kind(rates).items():
        own_rate = fmean(site.own_rate for site in group)
        rate = fmean(site.rate for site in group)
        max_rate = fmean(max(site.max_rate, site.own_rate) for site in group)
        lines.append(f"{name:<22}{len(group):>6}{own_rate:>8.3f}{rate:>8.3f}{max_rate:>8.3f}")
    return lines


def plot(history: Sequence[Reading], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5), dpi=100, layout="constrained")
    steps = [reading.step for reading in history]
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


def _why_not_raised(controller: Controller) -> str:
    if not controller.is_steering or controller.history[-1].held_out_loss is None:
        return "."
    if is_mostly_not_finite(controller.history):
        return f". {NOT_FINITE}"
    if controller.steps_per_pass is None:
        return ", since no input came twice. If the inputs are augmented or masked, pass epochs=."
    return ", since no overfitting was seen."
