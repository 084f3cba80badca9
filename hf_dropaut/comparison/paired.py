"""`compare`: the user's own trainer, with and without the one line."""

import inspect
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from statistics import fmean
from typing import TYPE_CHECKING, Any

from accelerate.utils import set_seed

from ..errors import DropAutError
from ..trainers.one_line import steer
from .building import MakeTrainer, TrainerSource
from .fingerprint import fingerprint
from .metrics import LOSS, choose_metric, is_greater_better
from .rows import check_unseen
from .scoring import rehearse, score_trainer
from .store import Run, RunStore
from .verdict import LOG_LOSS, Change, Verdict

if TYPE_CHECKING:
    from transformers import Trainer


def compare(
    make_trainer: MakeTrainer,
    *,
    test: object,
    seeds: int | Iterable[int] = 3,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Verdict:
    """Train with and without steering on each seed, score both on `test`, and say whether steering helped.

    No model is kept. The runs write nothing to the trainer's `output_dir`, and send nothing to a tracker or the Hub.

    Args:
        make_trainer: `make_trainer(seed)` builds a new model and an unsteered `Trainer` for it. It is called for each
            run, and once beforehand to check the set-up. The trainer's `args.seed` becomes that seed.
        test: A data set that the trainer can evaluate, and that it neither trains nor evaluates on.
        seeds: How many, counted from 1, or which. Two give a wide interval, and one gives none.
        metric: By default the trainer's `metric_for_best_model` or the first of its `compute_metrics`; or else
            accuracy; or else the loss.
        greater_is_better: By default True, unless the metric's name is that of a loss or an error, or the trainer's
            arguments say otherwise.
        resume: A JSON file to which each finished run's scores are added. A run that it holds is not trained again, if
            the model, the data, the arguments, the trainer's code and the options are all the same.
        progress: Whether to print a line about each run, to standard error.
        **options: For `steer`.
    """
    chosen_seeds = _checked_seeds(seeds)
    _check_options(options)
    source = TrainerSource(make_trainer)
    store = None if resume is None else RunStore(resume)
    with source.trainer(chosen_seeds[0]) as trainer:
        for_best_model = trainer.args.metric_for_best_model
        for_best_model_is_greater = trainer.args.greater_is_better
        if names := _check_test(trainer, test, options.get("held_out")):
            choose_metric(names, metric, for_best_model)
    del trainer

    runs: list[Run] = []
    name = LOSS
    for run, note in _paired_runs(source, store, chosen_seeds, test, options):
        runs.append(run)
        name = choose_metric(list(runs[0].scores), metric, for_best_model)
        if progress:
            print(_progress_line(runs, 2 * len(chosen_seeds), name, note), file=sys.stderr, flush=True)
    if greater_is_better is None:
        greater_is_better = is_greater_better(name, for_best_model, for_best_model_is_greater)
    return _verdict(runs, name, greater_is_better)


def _checked_seeds(seeds: int | Iterable[int]) -> tuple[int, ...]:
    if isinstance(seeds, Integral):
        seeds = range(1, int(seeds) + 1)
    chosen = tuple(seeds) if isinstance(seeds, Iterable) else ()
    are_whole = all(isinstance(seed, Integral) and 0 <= int(seed) < 2**32 for seed in chosen)
    if not chosen or not are_whole or len(set(chosen)) < len(chosen):
        raise DropAutError("seeds: give how many, such as 3, or different whole numbers from 0, such as [7, 8, 9].")
    return tuple(map(int, chosen))


def _check_options(options: Mapping[str, object]) -> None:
    try:
        inspect.signature(steer).bind(None, **options)
    except TypeError as error:
        raise DropAutError(f"compare passes its other arguments to steer, which {error}.") from None


def _check_test(trainer: "Trainer", test: object, held_out: object) -> list[str] | None:
    """Refuse a test set that is seen, or cannot be scored. Returns the names of the metrics, if they can be known."""
    is_data = hasattr(test, "__getitem__") or hasattr(test, "__iter__")
    is_wrong = isinstance(test, str | Mapping | Iterator) or hasattr(test, "batch_sampler")
    if not is_data or is_wrong:
        raise DropAutError(
            f"`test` is a {type(test).__name__}. Pass one data set, prepared as the trainer's eval_dataset would be."
        )
    if hasattr(test, "__len__") and len(test) == 0:  # type: ignore[arg-type]
        raise DropAutError("`test` is empty. Pass labelled rows that the trainer never sees.")
    seen = {
        "the trainer's train_dataset": trainer.train_dataset,
        "the trainer's eval_dataset": trainer.eval_dataset,
        "held_out": held_out,
    }
    check_unseen(test, seen)
    names, prepared = rehearse(trainer, test)
    if _has_new_columns(prepared, test):
        check_unseen(prepared, seen)
    return names


def _has_new_columns(prepared: object, test: object) -> bool:
    """Whether the trainer has tokenised the test set itself, as TRL's do."""
    return not set(getattr(prepared, "column_names", None) or ()) <= set(getattr(test, "column_names", None) or ())


def _paired_runs(
    source: TrainerSource, store: RunStore | None, seeds: Sequence[int], test: object, options: Mapping[str, Any]
) -> Iterator[tuple[Run, str | None]]:
    """Each run as it finishes, with a note on where it came from: None if it was stored."""
    for index, seed in enumerate(seeds):
        # The very first is steered, so that what steering refuses fails at once. Taking turns evens out the times.
        for is_steered in (True, False) if index % 2 == 0 else (False, True):
            yield _one_run(source, store, seed, test, options if is_steered else None)


def _one_run(
    source: TrainerSource, store: RunStore | None, seed: int, test: object, options: Mapping[str, Any] | None
) -> tuple[Run, str | None]:
    is_steered = options is not None
    setup = {}
    note = ""
    with source.trainer(seed) as trainer:
        if store is not None:
            setup = fingerprint(trainer, test, options)
            if stored := store.find(seed, is_steered, setup):
                return stored, None
            if differences := store.differences(seed, is_steered, setup):
                note = f" The stored run was not used, as it differs in: {', '.join(differences)}."

        set_seed(seed)
        started = time.perf_counter()
        if options is not None:
            steer(trainer, **options)
        trainer.train()
        seconds = time.perf_counter() - started

        set_seed(0)  # a collator that masks at random gives every run the same test
        run = Run(seed, is_steered, setup, seconds, score_trainer(trainer, test))
    if store is not None:
        store.add(run)
    return run, note


def _progress_line(runs: Sequence[Run], total: int, name: str, note: str | None) -> str:
    run = runs[-1]
    arm = "steered" if run.is_steered else "stock"
    line = f"Run {len(runs)} of {total}, seed {run.seed}, {arm}: {name} {run.scores[name].value:.4g}"
    if note is None:
        return f"{line}, as stored."
    line += f", trained in {_duration(run.seconds)}.{note}"
    left = (total - len(runs)) * fmean(done.seconds for done in runs)
    return f"{line} About {_duration(left)} of training left." if left else line


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _verdict(runs: Sequence[Run], name: str, greater_is_better: bool) -> Verdict:
    stock = [run for run in runs if not run.is_steered]
    steered = [run for run in runs if run.is_steered]

    def change(metric: str, is_greater: bool) -> Change:
        before = [run.scores[metric] for run in stock]
        after = [run.scores[metric] for run in steered]
        return Change.of(metric, before, after, greater_is_better=is_greater)

    has_log_loss = name != LOG_LOSS and all(LOG_LOSS in run.scores for run in runs)
    return Verdict(
        metric=change(name, greater_is_better),
        log_loss=change(LOG_LOSS, False) if has_log_loss else None,
        seeds=tuple(run.seed for run in stock),
        stock_seconds=fmean(run.seconds for run in stock),
        steered_seconds=fmean(run.seconds for run in steered),
    )
