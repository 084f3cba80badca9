"""The tables and the plot of docs/results.md, from the runs that are kept in benchmarks/."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.axes import Axes

from benchmarks.pretrained.tables import interval, print_pretrained_tables, print_table
from hf_dropaut.cli.comparison.methods import DEFAULT, GRID, STRENGTHS
from hf_dropaut.cli.comparison.summary import MethodSummary, summarise
from hf_dropaut.cli.comparison.table import read_runs
from hf_dropaut.cli.reporting.plots import figure_axes
from hf_dropaut.cli.tasks import task_named
from hf_dropaut.comparison import Difference

ROOT = Path(__file__).parents[2]
IMAGES = ("mlp-noisy", "mlp-narrow", "vit", "vit-long", "cnn")
CLASSIFIERS = (*IMAGES, "bert")
LANGUAGE_MODEL = "lm"
FIXED = "fixed-0.1"
SEEDS = range(11, 16)
EPOCHS = ("best", "last")
Results = dict[str, dict[str, MethodSummary]]  # by task and by method


def rows_of(name: str, methods: Sequence[str]) -> dict[str, MethodSummary]:
    task = task_named("causal-lm" if name == LANGUAGE_MODEL else "classification")
    rows = summarise(read_runs(ROOT / "benchmarks" / name), methods, SEEDS, methods[0], task)
    return {row.method: row for row in rows}


def scores(row: MethodSummary, epoch: str) -> list[float]:
    return row.scores if epoch == "best" else row.last_scores


def gains(name: str, rows: dict[str, MethodSummary], rival: str, epoch: str) -> list[float]:
    """By seed: the default's accuracy minus the rival's, or the relative change in perplexity."""
    pairs = zip(scores(rows[DEFAULT], epoch), scores(rows[rival], epoch), strict=True)
    return [ours / theirs - 1 if name == LANGUAGE_MODEL else ours - theirs for ours, theirs in pairs]


def mean_gain(results: Results, names: Sequence[str], rival: str, epoch: str) -> str:
    """Averaged over the tasks for each seed, so the interval is over seeds."""
    by_task = (gains(name, results[name], rival, epoch) for name in names)
    unit = "%" if LANGUAGE_MODEL in names else ""
    return interval([100 * fmean(seed) for seed in zip(*by_task, strict=True)]) + unit


def shown(name: str, row: MethodSummary) -> str:
    values = [score * (1 if name == LANGUAGE_MODEL else 100) for score in row.scores]
    return f"{fmean(values):.2f} ({stdev(values):.2f})"


def print_against_fixed_rates(results: Results) -> None:
    def differences(names: Sequence[str]) -> list[str]:
        rivals = ((FIXED, "best"), (GRID, "best"), (GRID, "last"))
        return [mean_gain(results, names, rival, epoch) for rival, epoch in rivals]

    lines = [
        [f"`{name}`", *(shown(name, rows[method]) for method in (FIXED, GRID, DEFAULT)), *differences([name])]
        for name, rows in results.items()
    ]
    lines.insert(len(CLASSIFIERS), ["**Mean**", "", "", "", *(f"**{cell}**" for cell in differences(CLASSIFIERS))])
    header = ("Fixed 0.1", "Grid", "Steered", "Against 0.1", "Against the grid", "At the last epoch")
    print_table(("Task", *header), lines)


def print_against_strengths() -> None:
    results = {name: rows_of(name, (STRENGTHS, DEFAULT)) for name in IMAGES}
    lines = [
        [f"`{name}`", shown(name, rows[STRENGTHS]), *(mean_gain(results, [name], STRENGTHS, epoch) for epoch in EPOCHS)]
        for name, rows in results.items()
    ]
    lines.append(["**Mean**", "", *(f"**{mean_gain(results, IMAGES, STRENGTHS, epoch)}**" for epoch in EPOCHS)])
    print_table(("Task", "Best of five strengths", "Steered against it", "At the last epoch"), lines)


def draw(axes: Axes, results: Results) -> None:
    for shift, epoch in ((-0.1, "best"), (0.1, "last")):
        gaps = [Difference.of(gains(name, results[name], GRID, epoch)) for name in CLASSIFIERS]
        margins = [100 * (gap.margin or 0) for gap in gaps]
        places = [place + shift for place in range(len(gaps))]
        axes.errorbar(places, [100 * gap.mean for gap in gaps], margins, fmt="o", capsize=3, label=f"{epoch} epoch")
    axes.axhline(0, color="grey", linestyle=":")
    axes.set_xticks(range(len(CLASSIFIERS)), CLASSIFIERS)
    axes.set(ylabel="test accuracy minus the grid's, in points")
    axes.figure.legend(loc="outside lower center", ncols=2, title="95% intervals over seeds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", type=Path, default=ROOT / "benchmarks" / "pretrained", help="a folder of runs")
    print_pretrained_tables(parser.parse_args().pretrained)
    results = {name: rows_of(name, (GRID, FIXED, DEFAULT)) for name in (*CLASSIFIERS, LANGUAGE_MODEL)}
    print_against_fixed_rates(results)
    print_against_strengths()
    with figure_axes(ROOT / "docs" / "benchmark.png", "One steered run against the best of five fixed rates") as axes:
        draw(axes, results)


if __name__ == "__main__":
    main()
