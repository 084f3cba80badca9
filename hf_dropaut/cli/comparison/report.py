"""A comparison's table and plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from hf_dropaut.comparison import Difference
from hf_dropaut.comparison.interval import CONFIDENCE

from ..reporting.plots import figure_axes
from ..tasks import Task
from .summary import Row

REPORT_FILES = TABLE_FILE, DATA_FILE, PLOT_FILE = "comparison.md", "comparison.json", "comparison.png"


def points(difference: Difference, factor: float = 100) -> str:
    margin = "" if difference.margin is None else f" ± {factor * difference.margin:.2f}"
    return f"{factor * difference.mean:+.2f}{margin}"


def table(rows: Sequence[Row], baseline: str, task: Task) -> str:
    title, factor = _headline(task)
    columns = ["Method", title, "Deviation", f"Against {baseline}", task.metrics[task.loss_metric].title]
    columns += ["Calibration error", "Rate", "Seconds", "Compute", "At the last epoch"]
    lines = [f"| {' | '.join(columns)} |", "| --- |" + " ---: |" * (len(columns) - 1)]
    for row in rows:
        cells = (
            row.method,
            f"{factor * row.score:.2f}",
            "" if row.deviation is None else f"{factor * row.deviation:.2f}",
            "" if row.method == baseline else points(row.difference, factor),
            f"{row.log_loss:.3f}",
            "" if row.calibration_error is None else f"{row.calibration_error:.3f}",
            f"{row.drop_rate:.2f}",
            f"{row.seconds:.0f}",
            f"{row.compute:.2f}",
            f"{factor * fmean(row.last_scores):.2f}" if row.last_scores else "",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_report(
    folder: Path, rows: Sequence[Row], seeds: Sequence[int], baseline: str, task: Task, conclusion: str | None
) -> str:
    """Write the three files, and return the table with its caption."""
    covers_rows = [row.difference.covers_rows for row in rows if row.method != baseline]
    scope = "the seeds and the test rows" if all(covers_rows) else "the seeds"
    if any(covers_rows) and not all(covers_rows):
        scope += ", and the test rows too unless an earlier release made the runs"
    text = (
        f"{table(rows, baseline, task)}\n\n"
        f"Test figures at the best epoch, as means over the seeds {', '.join(map(str, seeds))}. Differences are "
        f"paired by seed, with {CONFIDENCE:.0%} intervals over {scope}. "
        "Rate is that of element dropout at the chosen epoch. "
        f"Compute is the training time as a share of that of {baseline}.\n"
    )
    (folder / TABLE_FILE).write_text(f"{text}\n{conclusion}\n" if conclusion else text, encoding="utf-8")
    is_accuracy = task.headline == "accuracy"
    listed = [
        asdict(row) | {task.headline: row.score} | ({"accuracies": row.scores} if is_accuracy else {}) for row in rows
    ]
    data = {"seeds": list(seeds), "baseline": baseline, "metric": task.headline, "rows": listed, "verdict": conclusion}
    (folder / DATA_FILE).write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")

    (title, factor), others = _headline(task), [row for row in rows if row.method != baseline][::-1]
    with figure_axes(folder / PLOT_FILE, f"{title} on test data, against {baseline}") as axes:
        means = [factor * row.difference.mean for row in others]
        margins = [factor * (row.difference.margin or 0) for row in others]
        axes.errorbar(means, [row.method for row in others], xerr=margins, fmt="o", capsize=3)
        axes.axvline(0, color="grey", linestyle=":")
        axes.set(xlabel=f"difference, paired by seed, with {CONFIDENCE:.0%} intervals", ymargin=0.1)
    return text


def _headline(task: Task) -> tuple[str, float]:
    metric = task.metrics[task.headline]
    return (f"{metric.title} (%)", 100) if metric.style.endswith("%") else (metric.title, 1)
