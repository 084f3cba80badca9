"""The pretrained tables of docs/results.md, from the runs that benchmark_pretrained.py has kept."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.pretrained.rivals import RIVAL_TASKS, Pairs, at_convergence, at_equal_time, on_every_seed
from benchmarks.pretrained.runs import MissingRunError, Table, Trial
from benchmarks.pretrained.tasks import ANSWERS, TASKS
from hf_dropaut.comparison import Difference

STOCK, STEERED = 0, 1  # the sides of a pair


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def interval(differences: Sequence[float]) -> str:
    difference = Difference.of(differences)
    return f"{difference.mean:+.2f}" + (f" ± {difference.margin:.2f}" if difference.margin else "")


def column(pairs: Pairs, side: int, name: str) -> list[float]:
    return [pair[side][name] for pair in pairs]


def score_cells(task: str, pairs: Pairs, name: str) -> list[str]:
    """Return both scores, the gain in points or for perplexity in percent, and the ratio of the times."""
    stock, steered = (column(pairs, side, name) for side in (STOCK, STEERED))
    if TASKS[task].form == ANSWERS:
        gain = interval([100 * (ours / theirs - 1) for theirs, ours in zip(stock, steered, strict=True)]) + "%"
    else:
        gain = interval([ours - theirs for theirs, ours in zip(stock, steered, strict=True)])
    time = sum(column(pairs, STEERED, "cpu_seconds")) / sum(column(pairs, STOCK, "cpu_seconds"))
    return [*(f"{fmean(scores):.2f} ({stdev(scores):.2f})" for scores in (stock, steered)), gain, f"{time:.2f}"]


def print_rivals(table: Table) -> None:
    rows = []
    for task in RIVAL_TASKS:
        for length, tune in (("equal time", at_equal_time), ("convergence", at_convergence)):
            with suppress(MissingRunError):
                stock, steered = tune(task, table.read)
                pairs = on_every_seed(stock, steered, table.read)
                head_rate = stock.head_rate or stock.learning_rate
                dropout = "its own" if stock.dropout else "none"
                settings = [f"{stock.epochs:g}", f"{stock.learning_rate:g}, {head_rate:g}", dropout]
                rows.append([f"`{task}`, {length}", *settings, *score_cells(task, pairs, "best_test")])
    settings = ["Epochs", "Learning rates: body, head", "Dropout"]
    print_table(("Task", *settings, "Tuned stock", "Steered", "Difference", "Time"), rows)


def print_usual_runs(table: Table) -> None:
    tasks = {}
    for task in sorted(TASKS):
        with suppress(MissingRunError):
            tasks[task] = on_every_seed(Trial.usual(task), Trial.usual(task, steered=True), table.read)
    rows = [[f"`{task}`", *score_cells(task, pairs, "test")] for task, pairs in tasks.items()]
    print_table(("Task", "Stock", "Steered", "Difference", "Time"), rows)

    figures = [
        (side, prefix + name)
        for name in ("log_loss", "calibration_error")
        for side, prefix in ((STOCK, ""), (STOCK, "tempered_"), (STEERED, ""))
    ]
    rows = [
        [f"`{task}`", *(f"{fmean(column(pairs, side, name)):.3f}" for side, name in figures)]
        for task, pairs in tasks.items()
        if "log_loss" in pairs[0][STOCK]
    ]
    sides = ("With a temperature", "Steered")
    print_table(("Task", "Log-loss: stock", *sides, "Calibration error: stock", *sides), rows)


def print_pretrained_tables(folder: Path) -> None:
    print_rivals(Table(folder / "rivals.csv"))
    print_usual_runs(Table(folder / "runs.csv"))
