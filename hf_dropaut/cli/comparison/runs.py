"""Training every method on every seed. Each run is saved as it finishes, so a comparison resumes between runs."""

import importlib.util
import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hf_dropaut.errors import DropAutError, TrainingStoppedError
from hf_dropaut.layers import all_layers

from ..training.defaults import with_defaults
from ..training.fit import fit, start_accelerator
from ..training.loop import TrainingLoop
from ..training.metrics import score
from ..training.settings import TrainSettings
from ..training.setup import Setup, build_model, set_up, task_of
from . import methods
from .identity import changed_settings, check_same_run, hash_files
from .methods import CONCRETE, DEFAULT, MONTE_CARLO, OPTUNA, SCALE, SEARCHES, STOCK, UNIFORM
from .migrations import continue_settings, warn_of_older_defaults
from .scoring import score_ways
from .table import RUNS_FILE, Runs, read_runs, update_runs


def run_all(base: TrainSettings, names: Sequence[str], seeds: Sequence[int], folder: Path) -> Iterator[str]:
    """Do the runs that `folder` lacks, and yield a line about each."""
    wanted = methods.runs_for(names)
    base = replace(base, task=task_of(base).name)
    _check(base, wanted)
    done = read_runs(folder)
    if base.overwrite_output_dir:  # each run stays in the table until its successor has finished
        done = {}
    base = continue_settings(base, done)
    files = hash_files(base)

    pending: dict[int, dict[str, TrainSettings]] = {}
    reused: Runs = {}
    for seed, name in itertools.product(seeds, wanted):
        settings = replace(methods.settings_for(name, base), seed=seed)
        run = done.get((name, seed))
        if run:
            check_same_run(f"{name}, seed {seed}, in {folder / RUNS_FILE}", run, settings, files)
        if run and wanted[name] <= run["scores"].keys():
            reused[name, seed] = run
        else:
            pending.setdefault(seed, {})[name] = settings
    if pending:
        warn_of_older_defaults(reused)

    accelerator = start_accelerator(folder, base.mixed_precision)
    if accelerator.num_processes > 1:
        raise DropAutError("compare runs in one process. To use several devices, start it once for each of --seeds.")
    for seed, runs in pending.items():
        setup = set_up(replace(base, seed=seed))
        for name, settings in runs.items():
            ways = wanted[name] | set(done.get((name, seed), {}).get("scores", ()))
            identity = {"settings": changed_settings(settings), "files": files}
            if name in SEARCHES[OPTUNA]:
                settings = _settings_of_trial(name, settings, setup, read_runs(folder))
            try:
                run = run_one(accelerator, setup, settings, ways, method=name)
            except TrainingStoppedError as error:
                raise TrainingStoppedError(f"{name}, seed {seed}: {error} Finished runs are kept.") from None
            update_runs(folder, {(name, seed): run | identity | {"kinds": " ".join(settings.kinds or ())}})
            task = setup.data.task
            figure = format(run["scores"][UNIFORM]["validation"][task.headline], task.metrics[task.headline].style)
            yield f"{name}, seed {seed}: {figure} on validation"


def _settings_of_trial(name: str, settings: TrainSettings, setup: Setup, done: Runs) -> TrainSettings:
    from .search import next_rates

    layers = all_layers(build_model(setup, settings.dropaut())).values()
    earlier_trials = SEARCHES[OPTUNA][: SEARCHES[OPTUNA].index(name)]
    scores = [done[trial, settings.seed]["scores"][UNIFORM]["validation"] for trial in earlier_trials]
    merits = [setup.data.task.merit(validation)[0] for validation in scores]
    rates = next_rates({layer.kind: layer.max_rate for layer in layers}, merits, settings.seed)
    return replace(settings, kinds=[f"{kind}={rate}" for kind, rate in rates.items()])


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
        methods.settings_for(name, base).check()
        if ways != {UNIFORM} and not task_of(base).has_classes:
            raise DropAutError(
                f"+scale and +mc are for classifiers, not for --task {task_of(base).name}. Leave them out."
            )
        if MONTE_CARLO in ways and not base.mc_samples:
            raise DropAutError(f"{name}+mc needs --mc_samples of 1 or more.")
        if base.retrain_on_all and (SCALE in ways or name == CONCRETE):
            raise DropAutError("--retrain_on_all works with neither +scale nor concrete. Leave them out of --methods.")
    for method, package in ((CONCRETE, "concretedropout"), (OPTUNA, "optuna")):
        if methods.members(method)[0] in wanted and importlib.util.find_spec(package) is None:
            raise DropAutError(f"The method {method} needs another package: pip install {package}.")
