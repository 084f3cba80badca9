"""The picture of a steered run: both losses, and the strength."""

from collections.abc import Sequence
from pathlib import Path

from .controller import Reading


def plot_history(history: Sequence[Reading], path: Path) -> None:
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
