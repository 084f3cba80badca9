"""The tables and the plot of docs/results.md, from the runs that `hf-dropaut compare` left in benchmarks/."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hf_dropaut.cli.comparison.methods import DEFAULT, GRID, OPTUNA, STRENGTHS, runs_for
from hf_dropaut.cli.comparison.report import points
from hf_dropaut.cli.comparison.summary import Difference, Row, summarise
from hf_dropaut.cli.comparison.table import read_runs
from hf_dropaut.cli.reporting.plots import figure_axes
from hf_dropaut.cli.tasks import task_named
from timing import print_row

ROOT = Path(__file__).parent.parent
FROM_SCRATCH = ("mlp-noisy", "mlp-narrow", "bert", "vit", "vit-long", "cnn")
CLASSIFIERS, LANGUAGE_MODELS = (*FROM_SCRATCH, "minilm"), ("lm", "distilgpt2")
FIXED, SEEDS, EPOCHS = "fixed-0.1", range(11, 16), ("best", "last")
COLUMNS = ("Fixed 0.1", "Grid", "Steered", "Against 0.1", "Against the grid")
UNSEEN_SEEDS = range(16, 21)  # of minilm, which had no part in the rule for short runs


def rows_of(name: str, methods: Sequence[str], among: Sequence[int] = SEEDS) -> dict[str, Row]:
    """Over the seeds on which all of these methods have been run."""
    runs, task = (
        read_runs(ROOT / "benchmarks" / name),
        task_named("causal-lm" if name in LANGUAGE_MODELS else "classification"),
    )
    seeds = [seed for seed in among if all((member, seed) in runs for member in runs_for(methods))]
    return {row.method: row for row in summarise(runs, methods, seeds, methods[0], task)} if seeds else {}


def scores(row: Row, epoch: str) -> list[float]:
    return row.scores if epoch == "best" else row.last_scores


def gains(name: str, rows: dict[str, Row], rival: str, epoch: str) -> list[float]:
    """By seed: the default's accuracy minus the rival's, or the relative change in perplexity."""
    pairs = zip(scores(rows[DEFAULT], epoch), scores(rows[rival], epoch), strict=True)
    return [ours / theirs - 1 if name in LANGUAGE_MODELS else ours - theirs for ours, theirs in pairs]


def mean_gain(results: dict[str, dict[str, Row]], names: Sequence[str], rival: str, epoch: str) -> Difference:
    """Averaged over the tasks for each seed that they all have, so the interval is over seeds."""
    by_task = (gains(name, results[name], rival, epoch) for name in names)
    return Difference.of([fmean(seed) for seed in zip(*by_task, strict=False)])


def shown(name: str, row: Row, epoch: str) -> str:
    values = [score * (1 if name in LANGUAGE_MODELS else 100) for score in scores(row, epoch)]
    return f"{fmean(values):.2f}" + (f" ({stdev(values):.2f})" if len(values) > 1 else "")


def header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def print_against_fixed_rates(label: str, name: str, rows: dict[str, Row], epoch: str) -> None:
    unit = "%" * (name in LANGUAGE_MODELS)
    figures = (shown(name, rows[method], epoch) for method in (FIXED, GRID, DEFAULT))
    changes = (points(Difference.of(gains(name, rows, rival, epoch))) + unit for rival in (FIXED, GRID))
    print_row(label, *figures, *changes)


def print_search(search: str) -> None:
    """Steering against a search over its own kinds, on the tasks where that has been run."""
    header("Task", "Seeds", f"`{search}`", "Steered", "Difference", "At the last epoch")
    results = {name: rows for name in (*CLASSIFIERS, *LANGUAGE_MODELS) if (rows := rows_of(name, (search, DEFAULT)))}
    for name, rows in results.items():
        unit = "%" * (name in LANGUAGE_MODELS)
        figures = (shown(name, rows[method], "best") for method in (search, DEFAULT))
        changes = (points(Difference.of(gains(name, rows, search, epoch))) + unit for epoch in EPOCHS)
        print_row(f"`{name}`", str(len(rows[search].scores)), *figures, *changes)


def main() -> None:
    results = {name: rows_of(name, (GRID, FIXED, DEFAULT)) for name in (*CLASSIFIERS, *LANGUAGE_MODELS)}
    for epoch in EPOCHS:
        header(f"At the {epoch} epoch", *COLUMNS)
        for name, rows in results.items():
            print_against_fixed_rates(f"`{name}`", name, rows, epoch)
            for label, group in (("Mean, from scratch", FROM_SCRATCH), ("Mean, all classifiers", CLASSIFIERS)):
                if name == group[-1]:
                    means = (f"**{points(mean_gain(results, group, rival, epoch))}**" for rival in (FIXED, GRID))
                    print_row(f"**{label}**", "", "", "", *means)

    header("Task", "Log-loss: fixed 0.1", "Grid", "Steered", "CPU seconds: grid", "Steered", "Share")
    for name, rows in results.items():
        grid, ours = rows[GRID].cpu_seconds, rows[DEFAULT].cpu_seconds
        losses = (f"{rows[method].log_loss:.3f}" for method in (FIXED, GRID, DEFAULT))
        print_row(f"`{name}`", *losses, f"{grid:.0f}", f"{ours:.0f}", f"{ours / grid:.2f}")

    for search in (STRENGTHS, OPTUNA):
        print_search(search)

    header("`minilm`, seeds 16 to 20", *COLUMNS)
    unseen = rows_of("minilm", (GRID, FIXED, DEFAULT), UNSEEN_SEEDS)
    for epoch in EPOCHS:
        print_against_fixed_rates(f"At the {epoch} epoch", "minilm", unseen, epoch)

    with figure_axes(ROOT / "docs" / "benchmark.png", "One steered run against the best of five fixed rates") as axes:
        draw(axes, results)


def draw(axes: Any, results: dict[str, dict[str, Row]]) -> None:
    for shift, epoch in ((-0.1, "best"), (0.1, "last")):
        gaps = [Difference.of(gains(name, results[name], GRID, epoch)) for name in CLASSIFIERS]
        margins = [100 * (gap.margin or 0) for gap in gaps]
        places = [place + shift for place in range(len(gaps))]
        axes.errorbar(places, [100 * gap.mean for gap in gaps], margins, fmt="o", capsize=3, label=f"{epoch} epoch")
    axes.axhline(0, color="grey", linestyle=":")
    axes.set_xticks(range(len(CLASSIFIERS)), CLASSIFIERS)
    axes.set(ylabel="test accuracy minus the grid's, in points")
    axes.figure.legend(loc="outside lower center", ncols=2, title="95% intervals over seeds")


if __name__ == "__main__":
    main()
