"""The pretrained tables of docs/results.md, from the runs that benchmark_pretrained.py has kept."""

import csv
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from hf_dropaut.comparison import Difference
from pretrained_rivals import GRID_PREFIX, GRID_RATES

Run = dict[str, str]
Runs = dict[tuple[str, str, str], Run]  # by task, seed and method
Pair = tuple[Run, Run]  # a rival's run and the steered one, of one seed

LANGUAGE_MODEL = "gsm8k"  # scored by perplexity, and left out of the means
UNSEEN = ("mrpc", "sst5", "stsb", "wnut17")  # which played no part in choosing the methods


def read_runs(path: Path) -> Runs:
    """A task that was run in several ways counts as several, each named with its learning rate and its epochs."""
    runs = list(csv.DictReader(path.read_text().splitlines()))
    ways = Counter(task for task, _, _ in {(run["task"], run["learning_rate"], run["epochs"]) for run in runs})

    def name(run: Run) -> str:
        way = f", {float(run['learning_rate']):g} for {run['epochs']} epochs"
        return run["task"] + way * (ways[run["task"]] > 1)

    return {(name(run), run["seed"], run["method"]): run for run in runs}


def pairs_with(runs: Runs, rival: str) -> dict[str, list[Pair]]:
    pairs = defaultdict(list)
    for (task, seed, method), run in sorted(runs.items()):
        if method == "steered" and (task, seed, rival) in runs:
            pairs[task].append((runs[task, seed, rival], run))
    return pairs


def with_best_epochs(runs: Runs) -> Runs:
    """Two more rivals: the stock run at its best epoch, and the best epoch of a whole grid, both by validation."""
    added = {}
    for task, seed, _ in (key for key in runs if key[2] == "stock"):
        stock = runs[task, seed, "stock"]
        added[task, seed, "best epoch"] = stock | {"test": stock["best_test"]}
        grid = [stock, *(run for key, run in runs.items() if key[:2] == (task, seed) and GRID_PREFIX in key[2])]
        if len(grid) == len(GRID_RATES):
            choose = min if task == LANGUAGE_MODEL else max
            best = choose(grid, key=lambda run: float(run["best_validation"]))
            cost = sum(float(run["cpu_seconds"]) for run in grid)
            added[task, seed, "grid"] = best | {"test": best["best_test"], "cpu_seconds": str(cost)}
    return runs | added


def column(pairs: Sequence[Pair], side: int, name: str) -> list[float]:
    return [float(pair[side][name]) for pair in pairs]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def gains(task: str, pairs: Sequence[Pair]) -> list[float]:
    """In points, or for perplexity its change in percent."""
    scores = zip(column(pairs, 0, "test"), column(pairs, 1, "test"), strict=True)
    return [100 * (ours / theirs - 1) if task == LANGUAGE_MODEL else ours - theirs for theirs, ours in scores]


def interval(differences: Sequence[float], unit: str = "") -> str:
    if not differences:
        return ""
    difference = Difference.of(differences)
    return f"{difference.mean:+.2f}" + (f" ± {difference.margin:.2f}" if difference.margin else "") + unit


def mean_gain(tasks: dict[str, list[Pair]], names: Sequence[str]) -> str:
    """The tasks are averaged within each seed that they all have."""
    return interval([fmean(seed) for seed in zip(*(gains(name, tasks[name]) for name in names), strict=False)])


def time_ratio(pairs: Sequence[Pair]) -> float:
    return sum(column(pairs, 1, "cpu_seconds")) / sum(column(pairs, 0, "cpu_seconds"))


def task_gain(task: str, pairs: Sequence[Pair]) -> str:
    return interval(gains(task, pairs), "%" if task == LANGUAGE_MODEL else "")


def print_scores(tasks: dict[str, list[Pair]], with_means: bool = True) -> None:
    rows = []
    for task, pairs in tasks.items():
        sides = (column(pairs, side, "test") for side in (0, 1))
        scores = [f"{fmean(side):.2f}" + (f" ({stdev(side):.2f})" if len(side) > 1 else "") for side in sides]
        changed = f"{sum(column(pairs, 1, 'changed')):.0f} of {len(pairs)}"
        rows.append([f"`{task}`", *scores, task_gain(task, pairs), changed, f"{time_ratio(pairs):.2f}"])
    scored = [task for task in tasks if task != LANGUAGE_MODEL]
    for title, names in (("Mean", scored), ("Mean of the unseen", [task for task in scored if task in UNSEEN])):
        if with_means and len(names) > 2:
            time = fmean(time_ratio(tasks[name]) for name in names)
            rows.append([f"**{title}**", "", "", f"**{mean_gain(tasks, names)}**", "", f"{time:.2f}"])
    print_table(("Task", "Stock", "Steered", "Difference", "Changed", "Time"), rows)


def print_rivals(runs: Runs, names: Sequence[str]) -> None:
    titles = {
        "best epoch": "The stock run at its best epoch",
        "grid": "The grid at its best epoch",
        "neftune": "NEFTune",
    }
    scored = [name for name in names if name != LANGUAGE_MODEL]
    rows = []
    for rival, title in titles.items():
        if pairs := pairs_with(runs, rival):
            time = fmean(map(time_ratio, pairs.values()))
            seeds = str(min(map(len, pairs.values())))
            perplexity = task_gain(LANGUAGE_MODEL, pairs[LANGUAGE_MODEL])
            rows.append([title, seeds, mean_gain(pairs, scored), perplexity, f"{time:.2f}"])
    print_table(("Steered against", "Seeds", "Mean of the scores", "Perplexity", "Time"), rows)


def probability_figures(pairs: Sequence[Pair]) -> list[float]:
    """The log-loss and then the calibration error: stock, stock with a temperature, and steered."""
    return [
        fmean(column(pairs, side, prefix + name))
        for name in ("log_loss", "calibration_error")
        for side, prefix in ((0, ""), (0, "tempered_"), (1, ""))
    ]


def print_pretrained_tables(path: Path) -> None:
    runs = with_best_epochs(read_runs(path))
    tasks = pairs_with(runs, "stock")
    print_scores(tasks)
    print_rivals(runs, list(tasks))
    if (base := path.with_stem(f"{path.stem}-base")).exists():
        print_scores(pairs_with(read_runs(base), "stock"), with_means=False)

    classifiers = {task: probability_figures(pairs) for task, pairs in tasks.items() if pairs[0][0]["log_loss"]}
    rows = [[f"`{task}`", *(f"{figure:.3f}" for figure in figures)] for task, figures in classifiers.items()]
    changes = [fmean(figures[index] / figures[0] - 1 for figures in classifiers.values()) for index in (1, 2)]
    errors = [fmean(figures[index] for figures in classifiers.values()) for index in (3, 4, 5)]
    rows.append(["Mean", "", *(f"{change:+.1%}" for change in changes), *(f"{error:.3f}" for error in errors)])
    sides = ("With a temperature", "Steered")
    print_table(("Task", "Log-loss: stock", *sides, "Calibration error: stock", *sides), rows)
