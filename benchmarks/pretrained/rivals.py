"""The head start's rival: the best stock run that a search on validation data finds, short and at convergence."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.pretrained.runs import SEEDS, Figures, Trial
from benchmarks.pretrained.tasks import IMAGES, TASKS

Train = Callable[[Trial], Figures]
Pairs = list[tuple[Figures, Figures]]  # for each seed, the stock run and the steered one

RIVAL_TASKS = ("banking77", "wnut17", "cifar100")
EXTRA_STEPS = 1.2  # make up for the time that the one line takes
LEAST_RISE = 0.5  # points of validation score, from a longer run


def tune_short_run(task: str, train: Train) -> Trial:
    """Change one setting at a time on the first seed, and keep each change that raises the validation score."""
    usual = Trial.usual(task)
    best = replace(usual, epochs=round(EXTRA_STEPS * usual.epochs, 1))
    best = _better(train, best, replace(best, head_rate=_times(10, best.learning_rate)))
    best = _tune_dropout(best, train)
    if best.head_rate is not None:
        best = _better(train, best, replace(best, head_rate=_times(3, best.head_rate)))
    slower = _better(train, best, replace(best, learning_rate=_times(0.3, best.learning_rate)))
    if slower != best:
        return slower
    return _better(train, best, replace(best, learning_rate=_times(3, best.learning_rate)))


def tune_long_run(task: str, train: Train) -> Trial:
    """Tune again at twice the length, and go on doubling it until the validation score has stopped rising."""
    shorter = tune_short_run(task, train)
    longer = _tune_dropout(replace(shorter, epochs=2 * TASKS[task].epochs), train)
    longer = _better(train, longer, replace(longer, learning_rate=_times(0.3, longer.learning_rate)))
    while _better(train, shorter, longer, margin=LEAST_RISE) == longer:
        shorter = longer
        longer = replace(shorter, epochs=2 * shorter.epochs)
    return longer


def tune_steered_run(task: str, train: Train) -> Trial:
    """Add the one line to the best short run, with or without the head's own learning rate."""
    best = replace(tune_short_run(task, train), steered=True, epochs=TASKS[task].epochs)
    return _better(train, best, replace(best, head_rate=None))


def at_equal_time(task: str, train: Train) -> tuple[Trial, Trial]:
    return tune_short_run(task, train), tune_steered_run(task, train)


def at_convergence(task: str, train: Train) -> tuple[Trial, Trial]:
    stock = tune_long_run(task, train)
    return stock, replace(stock, steered=True, head_rate=tune_steered_run(task, train).head_rate)


def on_every_seed(stock: Trial, steered: Trial, train: Train) -> Pairs:
    return [(train(replace(stock, seed=seed)), train(replace(steered, seed=seed))) for seed in SEEDS]


def _tune_dropout(best: Trial, train: Train) -> Trial:
    if TASKS[best.task].form == IMAGES:  # a ViT comes with none
        return best
    return _better(train, best, replace(best, dropout=not best.dropout))


def _better(train: Train, best: Trial, other: Trial, margin: float = 0.0) -> Trial:
    to_beat = train(best)["best_validation"] + margin
    return other if train(other)["best_validation"] > to_beat else best


def _times(factor: float, rate: float) -> float:
    """Multiply a learning rate, and round it to one digit."""
    return float(f"{factor * rate:.0e}")
