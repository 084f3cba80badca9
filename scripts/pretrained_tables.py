"""The pretrained tables of docs/results.md, from the runs that benchmark_pretrained.py has kept."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from hf_dropaut.comparison import Difference

Run = dict[str, str]
Pair = tuple[Run, Run]  # the stock and the steered run of one seed


def read_pairs(path: Path) -> dict[str, list[Pair]]:
    runs = {(run["task"], run["seed"], run["method"]): run for run in csv.DictReader(path.read_text().splitlines())}
    pairs = defaultdict(list)
    for (task, seed, method), run in sorted(runs.items()):
        if method == "steered" and (task, seed, "stock") in runs:
            pairs[task].append((runs[task, seed, "stock"], run))
    return pairs


def column(pairs: Sequence[Pair], side: int, name: str) -> list[float]:
    return [float(pair[side][name]) for pair in pairs]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def score_row(task: str, pairs: Sequence[Pair]) -> list[str]:
    stock = column(pairs, 0, "test")
    steered = column(pairs, 1, "test")
    scores = [f"{fmean(side):.2f}" + (f" ({stdev(side):.2f})" if len(side) > 1 else "") for side in (stock, steered)]
    difference = Difference.of([after - before for before, after in zip(stock, steered, strict=True)])
    change = f"{difference.mean:+.2f}" + (f" ± {difference.margin:.2f}" if difference.margin else "")
    time = sum(column(pairs, 1, "cpu_seconds")) / sum(column(pairs, 0, "cpu_seconds"))
    return [f"`{task}`", *scores, change, f"{time:.2f}"]


def probability_figures(pairs: Sequence[Pair]) -> list[float]:
    """The log-loss and then the calibration error: stock, stock with a temperature, and steered."""
    return [
        fmean(column(pairs, side, prefix + name))
        for name in ("log_loss", "calibration_error")
        for side, prefix in ((0, ""), (0, "tempered_"), (1, ""))
    ]


def print_pretrained_tables(runs: Path) -> None:
    tasks = read_pairs(runs)
    print_table(("Task", "Stock", "Steered", "Difference", "Time"), [score_row(*item) for item in tasks.items()])

    classifiers = {task: probability_figures(pairs) for task, pairs in tasks.items() if pairs[0][0]["log_loss"]}
    rows = [[f"`{task}`", *(f"{figure:.3f}" for figure in figures)] for task, figures in classifiers.items()]
    changes = [fmean(figures[index] / figures[0] - 1 for figures in classifiers.values()) for index in (1, 2)]
    errors = [fmean(figures[index] for figures in classifiers.values()) for index in (3, 4, 5)]
    rows.append(["Mean", "", *(f"{change:+.1%}" for change in changes), *(f"{error:.3f}" for error in errors)])
    sides = ("With a temperature", "Steered")
    print_table(("Task", "Log-loss: stock", *sides, "Calibration error: stock", *sides), rows)
