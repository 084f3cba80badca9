"""The tables and the plot of docs/results.md, from the runs that `hf-dropaut compare` left in benchmarks/."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean

from hf_dropaut.comparison.methods import GRID, GRID_METHODS, runs_for
from hf_dropaut.comparison.report import points
from hf_dropaut.comparison.summary import Difference, Row, summarise
from hf_dropaut.comparison.table import read_runs
from hf_dropaut.reporting.plots import figure_axes

ROOT = Path(__file__).parent.parent
TASKS = ("mlp-noisy", "mlp-narrow", "bert", "vit", "minilm", "cnn")
METHODS = (*GRID_METHODS, GRID, "paper", "concrete", "level", "default", "default+scale", "bottleneck", "units")
PLOTTED = ("fixed-0.1", "concrete", "default")
SEEDS = (1, 2, 3)
Results = Mapping[str, Mapping[str, Row]]  # by task and method


def is_run(task: str, *methods: str) -> bool:
    """Whether the methods have been run on every seed."""
    runs = read_runs(ROOT / "benchmarks" / task)
    return all((name, seed) in runs for name in runs_for(methods) for seed in SEEDS)


def rows_of(task: str) -> dict[str, Row]:
    methods = [method for method in METHODS if is_run(task, method)]
    runs = read_runs(ROOT / "benchmarks" / task)
    return {row.method: row for row in summarise(runs, methods, SEEDS, GRID)}


def against_grid(results: Results, method: str) -> Difference:
    """Averaged over the tasks for each seed, so the interval is over seeds."""
    gaps = [
        fmean(rows[method].accuracies[seed] - rows[GRID].accuracies[seed] for rows in results.values())
        for seed in range(len(SEEDS))
    ]
    return Difference.of(gaps)


def print_table(
    results: Results, methods: Iterable[str], cell: Callable[[Row], str], mean: Callable[[str], str]
) -> None:
    print(f"| Method | {' | '.join(results)} | Mean |\n| --- |{' ---: |' * (len(results) + 1)}")
    for method in methods:
        cells = [cell(rows[method]) if method in rows else "" for rows in results.values()]
        if any(cells):
            print(f"| {method} | {' | '.join(cells)} | {mean(method) if all(cells) else ''} |")
    print()


def main() -> None:
    results = {task: rows_of(task) for task in TASKS if is_run(task, GRID, *PLOTTED)}

    def mean_of(field: str, style: str) -> Callable[[str], str]:
        return lambda method: format(fmean(getattr(rows[method], field) for rows in results.values()), style)

    def accuracy(row: Row) -> str:
        return f"{row.accuracy:.2%} ({100 * (row.deviation or 0):.2f})"

    others, chosen = ["fixed-0.1", *METHODS[6:]], ["fixed-0.1", *METHODS[5:]]
    print_table(results, METHODS, accuracy, mean_of("accuracy", ".2%"))
    print_table(results, others, lambda row: points(row.difference), lambda name: points(against_grid(results, name)))
    print_table(results, chosen, lambda row: f"{row.log_loss:.3f}", mean_of("log_loss", ".3f"))
    print_table(results, chosen, lambda row: f"{row.compute:.2f} ({row.seconds:.0f} s)", mean_of("compute", ".2f"))

    with figure_axes(ROOT / "docs" / "benchmark.png", "One run against the best of five fixed rates") as axes:
        for shift, method in enumerate(PLOTTED, -1):
            gaps = [*(rows[method].difference for rows in results.values()), against_grid(results, method)]
            places = [place + shift / 5 for place in range(len(gaps))]
            margins = [100 * (gap.margin or 0) for gap in gaps]
            axes.errorbar(places, [100 * gap.mean for gap in gaps], margins, fmt="o", capsize=3, label=method)
        axes.axhline(0, color="grey", linestyle=":")
        axes.set_xticks(range(len(results) + 1), [*results, "mean"])
        axes.set(ylabel="test accuracy minus the grid's, in points")
        axes.figure.legend(loc="outside lower center", ncols=3, title="3 seeds, 95% intervals")


if __name__ == "__main__":
    main()
