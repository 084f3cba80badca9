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
from ..skipping import scorers_of
from ..trainers.one_line import steer
from .building import MakeTrainer, TrainerSource
from .metrics import LOG_LOSS, MetricChoice
from .rows import check_unseen
from .scoring import Evaluation, score_trainer
from .store import ScoredRun
from .verdict import Change, Verdict, factor_to_show

if TYPE_CHECKING:
    from transformers import Trainer

    from .resuming import Resumption

_AS_STORED = "as stored"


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
    A callback, collator, loss or metric object that serves every trainer begins each run with the same attributes.

    Args:
        make_trainer: `make_trainer(seed)` builds a new model and an unsteered `Trainer` for it. It is called for each
            run, and for each check of the set-up. The trainer's `args.seed` becomes that seed.
        test: A data set that the trainer can evaluate, and that it neither trains nor evaluates on.
        seeds: How many, counted from 1, or which. Two give a wide interval, and one gives none.
        metric: By default the trainer's `metric_for_best_model` or the first of its `compute_metrics`; or else
            accuracy; or else the loss.
        greater_is_better: By default as the trainer's arguments say of that metric, or as is known of a usual one,
            such as f1 or rmse. For any other it must be given.
        resume: A JSON file to which each finished run's scores are added. A run that it holds is not trained again, if
            the weights, the data and the settings are the same, and a replay of its first steps gives the same figures.
        progress: Whether to print a line about each run, to standard error.
        **options: For `steer`. With `skip_tokens`, the verdict is on the score and the time together.
    """
    from .resuming import Resumption  # importing the package does not load Trainer

    chosen_seeds = _parse_seeds(seeds)
    _check_options(options)
    source = TrainerSource(make_trainer)
    stored = None if resume is None else Resumption(resume, source, test, options)
    with source.trainer(chosen_seeds[0]) as trainer:
        choice = MetricChoice.of(trainer, metric, greater_is_better)
        _check_test(trainer, test, options.get("held_out"), choice)
        skips_tokens = bool(options.get("skip_tokens")) or scorers_of(trainer.model) is not None
    del trainer

    runs: list[ScoredRun] = []
    for seed, is_steered in _order_of_runs(chosen_seeds):
        run, origin = _find_or_train(source, stored, seed, test, options if is_steered else None)
        runs.append(run)
        name, is_greater_better = choice.choose(list(runs[0].scores))
        if progress:
            print(_progress_line(runs, 2 * len(chosen_seeds), name, origin), file=sys.stderr, flush=True)
    return _judge(runs, name, is_greater_better, weighs_time=skips_tokens)


def _parse_seeds(seeds: int | Iterable[int]) -> tuple[int, ...]:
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


def _check_test(trainer: "Trainer", test: object, held_out: object, choice: MetricChoice) -> None:
    """Before any training, refuse a test set that is seen, or that cannot be scored and judged."""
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
    rehearsal = Evaluation(trainer, is_rehearsal=True)
    scores = rehearsal.run(test)
    prepared_columns = set(getattr(rehearsal.dataset, "column_names", None) or ())
    if prepared_columns.difference(getattr(test, "column_names", None) or ()):  # TRL's trainers tokenise it themselves
        check_unseen(rehearsal.dataset, seen)
    if rehearsal.lacks_own_metrics:
        return
    if not scores:
        raise DropAutError("The trainer gives neither a metric nor a loss on `test`. Give it the labels.")
    choice.choose(list(scores))


def _order_of_runs(seeds: Sequence[int]) -> Iterator[tuple[int, bool]]:
    """The very first is steered, so that what steering refuses fails at once. Taking turns evens out the times."""
    for index, seed in enumerate(seeds):
        steered_first = index % 2 == 0
        yield seed, steered_first
        yield seed, not steered_first


def _find_or_train(
    source: TrainerSource, stored: "Resumption | None", seed: int, test: object, options: Mapping[str, Any] | None
) -> tuple[ScoredRun, str]:
    """Return the run, and a phrase on where it came from. A stock run has no `options`."""
    is_steered = options is not None
    run, differences = stored.find(seed, is_steered) if stored else (None, [])
    if run is not None:
        return run, _AS_STORED

    with source.trainer(seed) as trainer:
        set_seed(seed)
        started = time.perf_counter()
        if options is not None:
            steer(trainer, **options)
        trainer.train()
        seconds = time.perf_counter() - started
        set_seed(0)  # a collator that masks at random gives every run the same test
        run = ScoredRun(seed, is_steered, seconds, score_trainer(trainer, test))
    if stored:
        stored.add(run)
    origin = f"trained in {_duration(seconds)}"
    if differences:
        origin += f". The stored run was not used, as it differs in: {', '.join(differences)}"
    return run, origin


def _progress_line(runs: Sequence[ScoredRun], total: int, name: str, origin: str) -> str:
    run = runs[-1]
    arm = "steered" if run.is_steered else "stock"
    value = run.scores[name].value
    shown = factor_to_show(name, [value]) * value
    line = f"Run {len(runs)} of {total}, seed {run.seed}, {arm}: {name} {shown:#.4g}, {origin}."
    if origin == _AS_STORED or len(runs) == total:
        return line
    left = (total - len(runs)) * fmean(done.seconds for done in runs)
    return f"{line} About {_duration(left)} of training left."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _judge(runs: Sequence[ScoredRun], name: str, greater_is_better: bool, *, weighs_time: bool) -> Verdict:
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
        time=Change.of_seconds([run.seconds for run in stock], [run.seconds for run in steered]),
        weighs_time=weighs_time,
    )
