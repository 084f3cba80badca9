"""Training every method on every seed. Each finished run is one small file, so a comparison resumes between runs."""

import copy
import importlib.util
import itertools
import json
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import Accelerator
from accelerate.utils import set_seed

from ..data.splits import load_splits
from ..errors import DropAutError, TrainingStoppedError
from ..steering import drop_rates
from ..training.arguments import PATHS, resolved_recipe
from ..training.build import Data, build_config, build_model, build_processor, check_modality, prepare_data
from ..training.finish import fit_once
from ..training.loop import TrainingLoop
from ..training.metrics import score
from ..training.retraining import retrain, with_validation_in_train
from ..training.run import start_accelerator
from ..training.settings import TrainSettings
from .methods import CONCRETE, MONTE_CARLO, SCALE, UNIFORM, runs_for, settings_for
from .summary import Runs


@dataclass(frozen=True)
class Task:
    """What all methods share for one seed."""

    config: Any
    data: Data
    all_data: Data | None  # for retraining


def run_all(base: TrainSettings, methods: Sequence[str], seeds: Sequence[int], folder: Path) -> Iterator[str]:
    """Do the runs that `folder` lacks, and yield a line about each."""
    wanted = runs_for(methods)
    _check(base, wanted)
    if base.overwrite_output_dir:
        for name, seed in itertools.product(wanted, seeds):
            _path(folder, name, seed).unlink(missing_ok=True)
    pending = [
        (seed, [name for name, ways in wanted.items() if not _is_done(folder, name, seed, ways, base)])
        for seed in seeds
    ]
    accelerator = start_accelerator(base, folder)
    if accelerator.num_processes > 1:
        raise DropAutError("compare runs in one process. To use several devices, start it once for each of --seeds.")
    for seed, names in pending:
        task = prepare_task(replace(base, seed=seed)) if names else None
        for name in names:
            assert task is not None
            settings = replace(settings_for(name, base), seed=seed)
            ways = wanted[name] | set(_read(folder, name, seed).get("scores", ()))
            try:
                record = run_one(accelerator, task, settings, ways, concrete=name == CONCRETE)
            except TrainingStoppedError as error:
                raise TrainingStoppedError(f"{name}, seed {seed}: {error} Finished runs are kept.") from None
            _write(_path(folder, name, seed), record | {"settings": _identity(settings)})
            yield f"{name}, seed {seed}: {record['scores'][UNIFORM]['validation']['accuracy']:.2%} on validation"


def read_runs(folder: Path, methods: Sequence[str], seeds: Sequence[int]) -> Runs:
    return {(name, seed): _read(folder, name, seed) for name in runs_for(methods) for seed in seeds}


def prepare_task(settings: TrainSettings) -> Task:
    config, splits = build_config(settings), load_splits(settings, settings.seed)
    check_modality(config, splits)
    processor = build_processor(settings, config, splits)
    all_data = prepare_data(settings, with_validation_in_train(splits), processor) if settings.retrain_on_all else None
    return Task(config, prepare_data(settings, splits, processor), all_data)


def run_one(
    accelerator: Accelerator, task: Task, settings: TrainSettings, ways: Collection[str], *, concrete: bool = False
) -> dict[str, Any]:
    """Train one model, and score it by each way of predicting. `seconds` leaves out the time to score it."""
    data, size = task.data, settings.eval_batch_size
    loop_class: type[TrainingLoop] = TrainingLoop
    if concrete:
        from .concrete import ConcreteLoop

        loop_class = ConcreteLoop
    accelerator.free_memory()
    set_seed(settings.seed)
    model = build_model(settings, copy.deepcopy(task.config), data)
    loop = loop_class(accelerator, model, data, settings, None)
    set_seed(settings.seed + 1)
    progress = loop.run()
    if task.all_data:
        model = retrain(accelerator, copy.deepcopy(task.config), task.all_data, settings, progress, None)
    validation, seconds = progress.best_metrics(), progress.seconds
    scores = {UNIFORM: {"validation": validation, "test": score(model, data.test, size), "seconds": seconds}}
    if MONTE_CARLO in ways:
        scores[MONTE_CARLO] = scores[UNIFORM] | {"test": score(model, data.test, size, samples=settings.mc_samples)}
    if SCALE in ways:
        started = time.monotonic()
        fitted = fit_once(model, data, size, settings.seed, method=settings.scale_method)
        scores[SCALE] = scores[UNIFORM] | {"seconds": seconds + time.monotonic() - started}
        if fitted["epoch"]:
            scores[SCALE] |= {"validation": score(model, data.validation, size), "test": score(model, data.test, size)}
    assert progress.best is not None
    before_best = [entry["drop_rate"] for entry in progress.losses if entry["step"] <= progress.best["step"]]
    rate = before_best[-1] if before_best else fmean(drop_rates(model).values())
    return {"scores": scores, "best_epoch": progress.best["epoch"], "drop_rate": rate}


def _check(base: TrainSettings, wanted: dict[str, set[str]]) -> None:
    for name, ways in wanted.items():
        settings_for(name, base).check()
        if MONTE_CARLO in ways and not base.mc_samples:
            raise DropAutError(f"{name}+mc needs --mc_samples of 1 or more.")
        if base.retrain_on_all and (SCALE in ways or name == CONCRETE):
            raise DropAutError("--retrain_on_all works with neither +scale nor concrete. Leave them out of --methods.")
    if CONCRETE in wanted and importlib.util.find_spec("concretedropout") is None:
        raise DropAutError("The method concrete needs another package: pip install concretedropout.")


def _identity(settings: TrainSettings) -> dict[str, Any]:
    """The settings that differ from the defaults. Paths count by their last part, so a folder of runs can move."""
    defaults, recipe = resolved_recipe(TrainSettings()), resolved_recipe(settings)
    changed = {name: value for name, value in recipe.items() if value != defaults[name] or name == "variant"}
    return changed | {name: Path(changed[name]).name for name in PATHS if name in changed}


def _is_done(folder: Path, name: str, seed: int, ways: set[str], base: TrainSettings) -> bool:
    if not (record := _read(folder, name, seed)):
        return False
    then, now = record["settings"], _identity(replace(settings_for(name, base), seed=seed))
    for key in sorted(then | now):
        if then.get(key) != now.get(key):
            raise DropAutError(
                f"{_path(folder, name, seed)} was run with --{key} {then.get(key, 'at its default')}. "
                "Use the same flags, another --output_dir, or --overwrite_output_dir."
            )
    return ways <= record["scores"].keys()


def _path(folder: Path, name: str, seed: int) -> Path:
    return folder / "runs" / f"{name}-seed{seed}.json"


def _read(folder: Path, name: str, seed: int) -> dict[str, Any]:
    path = _path(folder, name, seed)
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _write(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record) + "\n", encoding="utf-8")
    partial.replace(path)
