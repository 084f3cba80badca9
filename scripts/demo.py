"""Train a model that overfits, with ordinary dropout and with steering, and draw both runs into runs/demo.png."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hf_dropaut.cli.training.arguments import parse_settings
from hf_dropaut.cli.training.run import train

RUNS = {
    "dropout 0.1": (Path("runs/demo-fixed"), "tab:grey", ["--variant", "fixed"]),
    "hf_dropaut": (Path("runs/demo"), "tab:orange", []),
}
PICTURE = Path("runs/demo.png")


def draw(histories: dict[str, Any]) -> None:
    figure = Figure(figsize=(10, 3), dpi=100, layout="constrained")
    accuracy, loss, strength = figure.subplots(1, 3)
    for name, history in histories.items():
        steps, colour = [entry["step"] for entry in history["validation"]], RUNS[name][1]
        accuracy.plot(steps, [100 * entry["accuracy"] for entry in history["validation"]], color=colour, label=name)
        loss.plot(steps, [entry["log_loss"] for entry in history["validation"]], color=colour)
    updates = histories["hf_dropaut"]["losses"]
    strength.plot([entry["step"] for entry in updates], [entry["strength"] for entry in updates], color="tab:orange")
    for axes, title in zip(
        figure.axes, ("Validation accuracy (%)", "Validation loss", "Dropout strength"), strict=True
    ):
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    accuracy.legend(frameon=False, loc="lower right")
    figure.savefig(PICTURE)


def main() -> None:
    histories, lines = {}, []
    for name, (folder, _, flags) in RUNS.items():
        results = train(
            parse_settings(["--recipe", "digits-noisy", "--output_dir", str(folder), "--overwrite_output_dir", *flags])
        )
        assert results is not None
        histories[name] = json.loads((folder / "history.json").read_text())
        lines.append(f"{name:<12} {results['test_accuracy']:.2%} on {results['run']['examples']['test']} test images")
    draw(histories)
    print("\nAt the best epoch:", *lines, f"Saved {PICTURE}", sep="\n")


if __name__ == "__main__":
    main()
