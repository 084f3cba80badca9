"""Reading the recipes, checkpoints, results and comparisons that earlier releases of the commands stored."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_dropaut.inference import Calibration
from hf_dropaut.layers.config import NETWORK_VARIANTS
from hf_dropaut.layers.kinds import ELEMENT
from hf_dropaut.methods.head_start import HeadStart
from hf_dropaut.methods.migrations import head_start_of

GAIN = "gain"  # a setting that chose an earlier rule. Whatever has it goes on under today's.
# A comparison stores only the settings that differ from these, which were once the defaults.
UNSTORED = {"learning_rate": 5e-5, "num_train_epochs": 3.0}


def recipe(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe as today's has it. One that a run saved lists every setting, and so shows which are newer than it."""
    is_of_a_run = {"drop_rate", "reduction_ratio", "scaling", "sites"} <= saved.keys()
    return settings_of_run(saved) if is_of_a_run else {name: value for name, value in saved.items() if name != GAIN}


def settings_of_run(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that repeat a run. Up to format 4, an AD network stayed at its site's own rate if that was 0."""
    is_steered_network = saved.get("variant") in NETWORK_VARIANTS and saved.get("dropaut_mode") != "paper"
    earlier = {"rate_if_zero": 0.0} if is_steered_network and saved.get("drop_rate") is None else {}
    return earlier | {name: value for name, value in saved.items() if name != GAIN}


def recipe_of_run(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own recipe, such that it gives the splits that the run had. Earlier releases let copies fall anywhere."""
    return {"split_copies": True, **saved}


def checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's progress.json of any format, as today's has it."""
    current = _checkpoint_of_format_1(saved) if saved["format_version"] == 1 else dict(saved)
    identity = {"--split_copies": True, "--skip_tokens": "no"} | current["identity"]
    flags = settings_of_run({name.removeprefix("--"): value for name, value in identity.items()})
    identity["--rate_if_zero"] = flags.get("rate_if_zero")
    if saved["format_version"] <= 3 and "a digest of the data" in identity:  # chats have since been tokenised otherwise
        identity.pop("a data checksum", None)
    return current | {"identity": identity}


def results(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's results.json, as today's has it. Up to format 3 it had no entry "methods"."""
    if "methods" in saved:
        return dict(saved)
    found: dict[str, Any] = {}
    if sentence := saved["run"].get("head_start"):
        found["head_start"] = HeadStart(**head_start_of(sentence))
    if saved.get("calibration"):
        found["calibration"] = Calibration(**saved["calibration"])
    sentences = {name: str(result) for name, result in found.items()}
    return {**saved, "methods": sentences} | {name: asdict(result) for name, result in found.items()}


def _checkpoint_of_format_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's progress.json, as format 2 has it. Format 1 knew element dropout alone."""
    progress = dict(saved["progress"])
    progress["steering"] = {"losses": progress.pop("recent_losses"), "history": progress.pop("losses")}
    return {"identity": saved["identity"] | {"--kinds": [ELEMENT]}, "progress": progress}


def comparison_of_format_1(folder: Path) -> dict[tuple[str, int], dict[str, Any]]:
    """The runs of a comparison, which were one file each."""
    runs = {}
    for path in folder.glob("runs/*-seed*.json"):
        name, _, seed = path.stem.rpartition("-seed")
        if seed.isdigit():
            runs[name, int(seed)] = json.loads(path.read_bytes())
    for settings in (run["settings"] for run in runs.values()):
        if settings["variant"] != "fixed" and "dropaut_mode" not in settings:
            settings |= {"kinds": [ELEMENT], GAIN: 1.6}
    return runs
