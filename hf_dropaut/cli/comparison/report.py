"""A comparison's table and plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from hf_dropaut.comparison.interval import CONFIDENCE

from ..reporting.plots import figure_axes
from ..tasks import Task
from .summary import MethodSummary

TABLE_FILE = "comparison.md"
DATA_FILE = "comparison.json"
PLOT_FILE = "comparison.png"
REPORT_FILES = (TABLE_FILE, DATA_FILE, PLOT_FILE)


def write_report(
    folder: Path, rows: Sequence[MethodSummary], seeds: Sequence[int], baseline: str, task: Task, conclusion: str | None
) -> str:
    """Write the three files, and return the table with its caption."""
    others = [row for row in rows if row.method != baseline]
    scope = "the seeds and the test rows" if all(row.difference.covers_rows for row in others) else "the seeds"
    text = (
        f"{_table(rows, baseline, task)}\n\n"
        f"Test figures at the best epoch, as means over the seeds {', '.join(map(str, seeds))}. Differences are "
        f"paired by seed, with {CONFIDENCE:.0%} intervals over {scope}. "
        "Rate is that of element dropout at the chosen epoch. "
        f"Compute is the training time as a share of that of {baseline}.\n"
    )
    (folder / TABLE_FILE).write_text(f"{text}\n{conclusion}\n" if conclusion else text, encoding="utf-8")

    listed = [asdict(row) | {task.headline: row.score} for row in rows]
    if task.headline == "accuracy":
        listed = [row | {"accuracies": row["scores"]} for row in listed]
    data = {"seeds": list(seeds), "baseline": baseline, "metric": task.headline, "rows": listed, "verdict": conclusion}
    (folder / DATA_FILE).write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")

    _plot(folder / PLOT_FILE, others[::-1], baseline, task)
    return text


def _table(rows: Sequence[MethodSummary], baseline: str, task: Task) -> str:
    title, factor = _headline(task)
    columns = ["Method", title, "Deviation", f"Against {baseline}", task.metrics[task.loss_metric].title]
    columns += ["Calibration error", "Rate", "Seconds", "Compute", "At the last epoch"]
    lines = [f"| {' | '.join(columns)} |", "| --- |" + " ---: |" * (len(columns) - 1)]

    def show(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{factor * value:{sign}.{4 if factor == 1 else 2}f}"

    for row in rows:
        margin = "" if row.difference.margin is None else f" ± {show(row.difference.margin)}"
        cells = (
            row.method,
            show(row.score),
            show(row.deviation),
            "" if row.method == baseline else show(row.difference.mean, "+") + margin,
            f"{row.log_loss:.3f}",
            "" if row.calibration_error is None else f"{row.calibration_error:.3f}",
            f"{row.drop_rate:.2f}",
            f"{row.seconds:.0f}",
            f"{row.compute:.2f}",
            show(fmean(row.last_scores)) if row.last_scores else "",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _plot(path: Path, rows: Sequence[MethodSummary], baseline: str, task: Task) -> None:
    title, factor = _headline(task)
    means = [factor * row.difference.mean for row in rows]
    margins = [factor * (row.difference.margin or 0) for row in rows]
    with figure_axes(path, f"{title} on test data, against {baseline}") as axes:
        axes.errorbar(means, [row.method for row in rows], xerr=margins, fmt="o", capsize=3)
        axes.axvline(0, color="grey", linestyle=":")
        axes.set(xlabel=f"difference, paired by seed, with {CONFIDENCE:.0%} intervals", ymargin=0.1)


def _headline(task: Task) -> tuple[str, float]:
    """Return the metric's title, and the factor that gives its unit."""
    metric = task.metrics[task.headline]
    return (f"{metric.title} (%)", 100) if metric.style.endswith("%") else (metric.title, 1)
