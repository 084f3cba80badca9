"""A comparison's table and plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..reporting.plots import figure_axes
from .summary import CONFIDENCE, Difference, Row

TABLE_FILE, DATA_FILE, PLOT_FILE = "comparison.md", "comparison.json", "comparison.png"


def points(difference: Difference) -> str:
    margin = "" if difference.margin is None else f" ± {100 * difference.margin:.2f}"
    return f"{100 * difference.mean:+.2f}{margin}"


def table(rows: Sequence[Row], baseline: str) -> str:
    lines = [
        f"| Method | Accuracy (%) | Deviation | Against {baseline} | Log-loss | Calibration error | Rate | Seconds | "
        "Compute |",
        "| --- |" + " ---: |" * 8,
    ]
    for row in rows:
        cells = (
            row.method,
            f"{100 * row.accuracy:.2f}",
            "" if row.deviation is None else f"{100 * row.deviation:.2f}",
            "" if row.method == baseline else points(row.difference),
            f"{row.log_loss:.3f}",
            f"{row.calibration_error:.3f}",
            f"{row.drop_rate:.2f}",
            f"{row.seconds:.0f}",
            f"{row.compute:.2f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_report(folder: Path, rows: Sequence[Row], seeds: Sequence[int], baseline: str) -> str:
    """Write the three files, and return the table."""
    text = (
        f"{table(rows, baseline)}\n\n"
        f"Test figures, as means over the seeds {', '.join(map(str, seeds))}. Differences are in points of accuracy, "
        f"paired by seed, with {CONFIDENCE:.0%} intervals. Rate is the mean drop rate at the chosen epoch. "
        f"Compute is the training time as a share of that of {baseline}.\n"
    )
    (folder / TABLE_FILE).write_text(text, encoding="utf-8")
    data = {"seeds": list(seeds), "baseline": baseline, "rows": list(map(asdict, rows))}
    (folder / DATA_FILE).write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")

    others = [row for row in rows if row.method != baseline][::-1]
    with figure_axes(folder / PLOT_FILE, f"Test accuracy against {baseline}") as axes:
        means = [100 * row.difference.mean for row in others]
        margins = [100 * (row.difference.margin or 0) for row in others]
        axes.errorbar(means, [row.method for row in others], xerr=margins, fmt="o", capsize=3)
        axes.axvline(0, color="grey", linestyle=":")
        axes.set(xlabel=f"points, paired by seed, with {CONFIDENCE:.0%} intervals", ymargin=0.1)
    return text
