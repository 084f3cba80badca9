"""Training every method on every seed. Each run is saved as it finishes, so a comparison resumes between runs."""

import importlib.util
import itertools
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from hf_dropaut.errors import DropAutError, TrainingStoppedError
from hf_dropaut.layers import all_layers

from .. import migrations
from ..data.files import file_hash
from ..training.arguments import PATHS, resolved_recipe
from ..training.defaults import with_defaults
from ..training.fit import fit, start_accelerator
from ..training.loop import TrainingLoop
from ..training.metrics import score
from ..training.settings import TrainSettings
from ..training.setup import Setup, build_model, set_up, task_of
from .methods import (
    CONCRETE,
    DEFAULT,
    MONTE_CARLO,
    OPTUNA,
    SCALE,
    SEARCHES,
    STOCK,
    UNIFORM,
    members,
    runs_for,
    settings_for,
)
from .scoring import score_ways
from .table import RUNS_FILE, Runs, read_runs, update_runs


def run_all(base: TrainSettings, methods: Sequence[str], seeds: Sequence[int], folder: Path) -> Iterator[str]:
    """Do the runs that `folder` lacks, and yield a line about each."""
    wanted, base = runs_for(methods), replace(base, task=task_of(base).name)
    _check(base, wanted)
    done, pending = read_runs(folder), dict[int, dict[str, TrainSettings]]()
    if base.overwrite_output_dir:  # each run stays in the table until its successor has finished
        done = {}
    base = _continuing(base, done)
    files = _file_hashes(base)
    for seed, name in itertools.product(seeds, wanted):
        settings = replace(settings_for(name, base), seed=seed)
        if run := done.get((name, seed)):
            earlier = migrations.recipe(run["settings"])
            _check_same(f"{name}, seed {seed}, in {folder / RUNS_FILE}", earlier, _identity(settings))
            _check_same_files(f"{name}, seed {seed}, in {folder / RUNS_FILE}", run.get("files", {}), files)
        if not run or wanted[name] - run["scores"].keys():
            pending.setdefault(seed, {})[name] = settings
    _warn_of_older_defaults(done, pending, seeds)
    accelerator = start_accelerator(folder, base.mixed_precision)
    if accelerator.num_processes > 1:
        raise DropAutError("compare runs in one process. To use several devices, start it once for each of --seeds.")
    for seed, runs in pending.items():
        setup = set_up(replace(base, seed=seed))
        for name, settings in runs.items():
            ways = wanted[name] | set(done.get((name, seed), {}).get("scores", ()))
            identity = _identity(settings)
            if name in SEARCHES[OPTUNA]:
                settings = _trial(name, settings, setup, read_runs(folder))
            try:
                run = run_one(accelerator, setup, settings, ways, method=name)
            except TrainingStoppedError as error:
                raise TrainingStoppedError(f"{name}, seed {seed}: {error} Finished runs are kept.") from None
            run |= {"settings": identity, "files": files, "kinds": " ".join(settings.kinds or ())}
            update_runs(folder, {(name, seed): run})
            task = setup.data.task
            figure = format(run["scores"][UNIFORM]["validation"][task.headline], task.metrics[task.headline].style)
            yield f"{name}, seed {seed}: {figure} on validation"


def _continuing(base: TrainSettings, done: Runs) -> TrainSettings:
    """`base` with the defaults that the finished runs had, and their variant and kinds if an earlier rule steered."""
    for run in done.values():
        base = base.continuing(
            {name: value for name, value in migrations.UNSTORED.items() if name not in run["settings"]}
        )
    earlier = {name: run["settings"] for (name, _), run in done.items() if migrations.GAIN in run["settings"]}
    if not earlier:
        return base
    warnings.warn("An earlier rule steered the finished runs. For today's alone, use a new folder.", stacklevel=2)
    return base.continuing(earlier.get(DEFAULT) or {"kinds": next(iter(earlier.values())).get("kinds")})


def _warn_of_older_defaults(done: Runs, pending: dict[int, dict[str, TrainSettings]], seeds: Sequence[int]) -> None:
    """Runs without scores by groups of rows date from before the default ended with a temperature."""
    kept = [seed for seed in seeds if (DEFAULT, seed) in done and DEFAULT not in pending.get(seed, {})]
    if pending and any(not done[DEFAULT, seed]["scores"][UNIFORM].get("without_group") for seed in kept):
        warnings.warn(
            "An earlier release made the finished runs of `default`, with its own rule and no temperature. "
            "For today's alone, use a new folder.",
            stacklevel=2,
        )


def _trial(name: str, settings: TrainSettings, setup: Setup, done: Runs) -> TrainSettings:
    from .search import next_rates

    max_rates = {layer.kind: layer.max_rate for layer in all_layers(build_model(setup, settings.dropaut())).values()}
    before = (done[earlier, settings.seed] for earlier in SEARCHES[OPTUNA][: SEARCHES[OPTUNA].index(name)])
    merits = [setup.data.task.merit(run["scores"][UNIFORM]["validation"])[0] for run in before]
    return replace(
        settings, kinds=[f"{kind}={rate}" for kind, rate in next_rates(max_rates, merits, settings.seed).items()]
    )


def run_one(
    accelerator: Accelerator, setup: Setup, settings: TrainSettings, ways: Collection[str], *, method: str = DEFAULT
) -> dict[str, Any]:
    """Train one model, and score it by each way of predicting. `seconds` leaves out the time to score it."""
    settings = with_defaults(settings, setup.config, len(setup.data.train.labels))
    loop_class: type[TrainingLoop] = TrainingLoop
    if method == CONCRETE:
        from .concrete import ConcreteLoop

        loop_class = ConcreteLoop
    started, last_test = time.process_time(), dict[str, float]()

    def score_last(model: Any) -> None:
        nonlocal started
        before = time.process_time()
        last_test.update(score(model, setup.data.test, settings.eval_batch_size, setup.data.task))
        started += time.process_time() - before

    is_stock = method == STOCK
    loop, progress = fit(accelerator, setup, settings, loop_class=loop_class, on_last_epoch=score_last, stock=is_stock)
    cpu_seconds = time.process_time() - started
    data = setup.data
    trained = {"validation": progress.best_metrics(), "seconds": progress.seconds}
    scores = score_ways(loop.model, data, settings, ways, trained, calibrates=method == DEFAULT and settings.calibrates)
    assert progress.best is not None
    history = [entry for entry in progress.steering["history"] if entry["step"] <= progress.best["step"]]
    rate = history[-1]["drop_rate"] if history else loop.drop_rate
    if not setup.all_data:  # a retrained model has only its last epoch
        last = {name: progress.validation[-1][name] for name in data.task.metrics}
        uniform = scores[UNIFORM]
        uniform |= {"last_validation": last, "last_test": last_test or uniform["test"]}
    return {
        "scores": scores,
        "best_epoch": progress.best["epoch"],
        "drop_rate": rate,
        "cpu_seconds": round(cpu_seconds, 2),
    }


def _check(base: TrainSettings, wanted: dict[str, set[str]]) -> None:
    for name, ways in wanted.items():
        settings_for(name, base).check()
        if ways != {UNIFORM} and not task_of(base).has_classes:
            raise DropAutError(
                f"+scale and +mc are for classifiers, not for --task {task_of(base).name}. Leave them out."
            )
        if MONTE_CARLO in ways and not base.mc_samples:
            raise DropAutError(f"{name}+mc needs --mc_samples of 1 or more.")
        if base.retrain_on_all and (SCALE in ways or name == CONCRETE):
            raise DropAutError("--retrain_on_all works with neither +scale nor concrete. Leave them out of --methods.")
    for method, package in ((CONCRETE, "concretedropout"), (OPTUNA, "optuna")):
        if members(method)[0] in wanted and importlib.util.find_spec(package) is None:
            raise DropAutError(f"The method {method} needs another package: pip install {package}.")


def _identity(settings: TrainSettings) -> dict[str, Any]:
    """The settings that differ from the defaults. Paths count by their last part, so a folder of runs can move."""
    defaults = resolved_recipe(TrainSettings(task="classification")) | migrations.UNSTORED
    recipe = resolved_recipe(settings)
    changed = {name: value for name, value in recipe.items() if value != defaults[name] or name == "variant"}
    return changed | {name: Path(changed[name]).name for name in PATHS if name in changed}


def _file_hashes(settings: TrainSettings) -> dict[str, str]:
    paths = {name: Path(getattr(settings, name)) for name in PATHS if getattr(settings, name)}
    return {name: file_hash(path) for name, path in paths.items() if path.is_file()}


def _check_same_files(run: str, then: dict[str, str], now: dict[str, str]) -> None:
    for name in sorted(then.keys() & now.keys()):
        if then[name] != now[name]:
            raise DropAutError(
                f"--{name} has changed since the run {run}. "
                "Use the file as it was, another --output_dir, or --overwrite_output_dir."
            )


def _check_same(run: str, then: dict[str, Any], now: dict[str, Any]) -> None:
    for key in sorted(then | now):
        if then.get(key) != now.get(key):
            raise DropAutError(
                f"{run} was run with --{key} {then.get(key, 'at its default')}. "
                "Use the same flags, another --output_dir, or --overwrite_output_dir."
            )
