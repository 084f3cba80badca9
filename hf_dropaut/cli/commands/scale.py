"""`hf-dropaut scale`: fitting scale vectors to a saved classifier, whether or not it was trained here."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from transformers import AutoConfig

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import Calibration
from hf_dropaut.methods.temperature import Temperature
from hf_dropaut.onnx import FULL
from hf_dropaut.patching.configs import PatchedConfig

from .. import migrations
from ..data.processors import token_limit
from ..data.settings import DataSettings, flag
from ..data.splits import Splits
from ..reporting.card import check_licence
from ..reporting.summary import summary
from ..storage import folders
from ..storage.disk import locked, needing_room
from ..storage.folders import HISTORY_FILE
from ..tasks import classification
from ..training.arguments import RECIPE_FILE, Parser, overridden, read_recipe
from ..training.facts import describe_data
from ..training.finish import calibrate_on_validation, fit_once, write_run
from ..training.known_classes import match_classes
from ..training.scores import final_scores
from ..training.settings import TrainSettings, split_commas
from ..training.setup import prepare_data


@dataclass
class ScaleSettings(DataSettings):
    """Fit scale vectors to a trained classifier. For the folder of a run, the data default to that run's."""

    sites: list[str] | None = flag(None, "Site names or globs. Default: the classifier's input.")
    max_scale: float = flag(2.0, "The largest entry of a vector.")
    method: str = flag("projected", "projected or paper.")
    epochs: int = flag(20, "Passes over a sample of the training data, or all of it with --method paper.")
    keep_scale_vectors: bool = flag(False, "Keep the fit even if it brings no clear gain. Default: as in the run.")
    no_calibration: bool = flag(False, "Do not fit a temperature afterwards. Default: as in the run.")
    output_dir: str | None = flag(None, "Where the result goes. Default: the run's own folder.")
    overwrite_output_dir: bool = flag(False, "Replace a model in --output_dir.")
    patched: bool = flag(False, "Save the model with its dropout layers. A model that was saved so stays so.")
    license: str | None = flag(None, "For the model card, such as apache-2.0. Default: the run's.")
    seed: int = flag(42, "Decides the splits. Default: the run's.")


def main(argv: Sequence[str]) -> None:
    parser = Parser(ScaleSettings, "hf-dropaut scale")
    parser.add_argument("model", help="a folder or a Hub id")
    flags = parser.given(argv)
    name = flags.pop("model")
    results = rescale(name, flags)
    print(*summary(classification.TASK, results, Path(flags.get("output_dir") or name)), sep="\n")


def rescale(name: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Fit, score and save. `flags` holds the fields of `ScaleSettings` that the user gave."""
    source = Path(name)
    recipe = read_recipe(str(source / RECIPE_FILE)) if (source / RECIPE_FILE).is_file() else {}
    if recipe and not flags.keys() & {"dataset_name", "train_file"}:
        recipe = migrations.recipe_of_run(recipe)
    shared = {field.name for field in fields(DataSettings)} | {"seed", "no_calibration", "keep_scale_vectors"}
    run = TrainSettings(**overridden(recipe, {key: value for key, value in flags.items() if key in shared}))
    options = ScaleSettings(**flags)
    run.only(DataSettings).check()
    if run.retrain_on_all and not run.validation_file:
        raise DropAutError(f"{name} was retrained on its validation data. Give unseen data with --validation_file.")
    if options.output_dir is None and not recipe:
        raise DropAutError(f"{name} is not the folder of a run, so it is left as it is. Give --output_dir.")
    target = Path(options.output_dir or name)
    with locked(target):
        return _rescale_into(target, name, recipe, run, options)


def _rescale_into(
    target: Path, name: str, recipe: dict[str, Any], run: TrainSettings, options: ScaleSettings
) -> dict[str, Any]:
    source = Path(name)
    reading = run.only(DataSettings)
    folders.check_replaceable(target, overwrite=options.overwrite_output_dir or options.output_dir is None)

    check_licence(options.license)
    task, model, processor = folders.load_with_sites(name)
    patched = options.patched or isinstance(AutoConfig.from_pretrained(name), PatchedConfig)
    folders.check_run_folder(target, processor, *[RECIPE_FILE] * bool(recipe))
    if not task.has_classes:
        raise DropAutError(f"{name} is a {task.noun}. This command takes classifiers: use fit_scale_vectors in Python.")
    splits = task.splits(reading, run.seed)
    task.head(model.config, splits.train.columns.is_image)
    if not splits.train.columns.is_image:
        processor.model_max_length = token_limit(model.config, run.max_length)
    data = prepare_data(reading, _in_model_order(splits, model.config), processor, task)
    model.to(PartialState().device)

    size = run.eval_batch_size
    how = {"sites": split_commas(options.sites), "max_scale": options.max_scale, "method": options.method}
    fitted = fit_once(model, data, run, epochs=options.epochs, **how)
    calibration = calibrate_on_validation(model, data, size, run.seed) if run.calibrates else None
    is_current = not folders.describes_other_weights(source)
    earlier = folders.read_results(source) if is_current else {}
    described = describe_data(run, splits)
    results = final_scores(model, data, splits.test_in_train(), run)
    results |= {"scale_vectors": fitted} | _methods_of(earlier, calibration)
    results["run"] = earlier["run"] if "command" in earlier.get("run", {}) else described
    results["run"]["images"] = described["images"]
    as_trained = TrainSettings(**recipe)
    if results["run"] is not described and (reading, run.seed) != (as_trained.only(DataSettings), as_trained.seed):
        results["scored_on"] = described
        warnings.warn(
            "These are not the run's own splits, so the rows that are scored may have been trained on.", stacklevel=2
        )
    if licence := options.license or earlier.get("license"):
        results["license"] = licence
    copied = (RECIPE_FILE, HISTORY_FILE) if is_current else (RECIPE_FILE,)
    texts = {file: (source / file).read_text(encoding="utf-8") for file in copied if (source / file).is_file()}
    history = json.loads(texts.get(HISTORY_FILE, "{}"))
    if (source / FULL).is_file():
        print("The ONNX files were made before this fit, so they are not kept. For new ones, run export --onnx.")
    with needing_room(target):
        write_run(target, model, data, results, texts, history, size, patched=patched, source=name)
    return results


def _methods_of(earlier: dict[str, Any], calibration: Calibration | None) -> dict[str, Any]:
    """The account of the run's methods. It has both temperatures, since the first is still in the weights."""
    sentences = dict(earlier.get("methods", {}))
    figures = {name: earlier[name] for name in sentences}
    first = earlier.get(Temperature.name)
    if first and first["temperature"] != 1:
        calibration = Calibration(first["temperature"] * (calibration.temperature if calibration else 1), first["rows"])
    if calibration:
        figures[Temperature.name] = asdict(calibration)
        sentences[Temperature.name] = str(calibration)
    return figures | {"methods": sentences}


def _in_model_order(splits: Splits, config: Any) -> Splits:
    """Match classes to the model's outputs by name. Order decides only if one side has no names."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    wanted = splits.classes
    matches = match_classes(wanted, names)
    has_no_names = names[0].casefold() == "label_0" or wanted == list(map(str, range(len(names))))
    if len(matches) == len(wanted):
        ids = np.array(list(matches.values()))
    elif len(wanted) == len(names) and has_no_names:
        ids = np.arange(len(names))
    else:
        raise DropAutError(
            f"The data's classes {splits.classes[:5]} are not the model's {list(config.id2label.values())[:5]}. "
            "Label the data with the model's class names or ids."
        )
    train, validation, test = (replace(part, labels=ids[part.labels]) for part in splits.parts().values())
    return Splits(train, validation, test, list(config.id2label.values()))
