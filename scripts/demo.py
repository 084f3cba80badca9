"""Train a model that overfits, with ordinary dropout and with steering, and draw both runs into runs/demo.png.

Early stopping, the usual remedy, keeps the ordinary run's best epoch.
"""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hf_dropaut.cli.training.arguments import parse_settings
from hf_dropaut.cli.training.run import train

History = dict[str, Any]
PICTURE = Path("runs/demo.png")


def train_on_digits(folder: str, *flags: str) -> tuple[History, float]:
    """Return the run's history, and the test accuracy of its best epoch."""
    results = train(
        parse_settings(["--recipe", "digits-noisy", "--output_dir", folder, "--overwrite_output_dir", *flags])
    )
    assert results is not None
    return json.loads(Path(folder, "history.json").read_text()), results["test_accuracy"]


def draw(fixed: History, steered: History, caption: str) -> None:
    figure = Figure(figsize=(10, 3.2), dpi=100, layout="constrained")
    accuracy, loss, strength = figure.subplots(1, 3)
    for axes, metric, factor in ((accuracy, "accuracy", 100), (loss, "log_loss", 1)):
        for history, colour, name in ((fixed, "tab:grey", "dropout 0.1"), (steered, "tab:orange", "hf_dropaut")):
            steps = [entry["step"] for entry in history["validation"]]
            axes.plot(steps, [factor * entry[metric] for entry in history["validation"]], color=colour, label=name)
        kept = [factor * fixed["best"][metric]] * 2
        span = [fixed["best"]["step"], fixed["validation"][-1]["step"]]
        axes.plot(span, kept, "o--", markevery=[0], color="tab:blue", label="dropout 0.1, stopped early")
    updates = steered["losses"]
    strength.plot([entry["step"] for entry in updates], [entry["strength"] for entry in updates], color="tab:orange")

    titles = ("Validation accuracy (%)", "Validation loss", "Dropout strength")
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    accuracy.legend(frameon=False, loc="lower right")
    figure.supxlabel(caption, fontsize="medium")
    figure.savefig(PICTURE)


def main() -> None:
    fixed, fixed_accuracy = train_on_digits("runs/demo-fixed", "--variant", "fixed")
    steered, steered_accuracy = train_on_digits("runs/demo")
    caption = (
        f"Test accuracy at the best epoch, on clean labels: {fixed_accuracy:.1%} with early stopping alone, "
        f"{steered_accuracy:.1%} with hf_dropaut."
    )
    draw(fixed, steered, caption)
    print(f"\n{caption}\nSaved {PICTURE}")


if __name__ == "__main__":
    main()
