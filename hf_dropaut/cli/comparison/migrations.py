"""Going on with a comparison that an earlier release began."""

import warnings

from ..migrations import GAIN, UNSTORED, settings_of_run
from ..training.settings import TrainSettings
from .methods import DEFAULT, UNIFORM
from .table import Runs

_NEW_FOLDER = "To compare only runs of this release, use a new --output_dir."


def continue_settings(base: TrainSettings, done: Runs) -> TrainSettings:
    """Give `base` the defaults that the finished runs had, and their variant and kinds if an earlier rule steered."""
    for run in done.values():
        base = base.continuing({name: value for name, value in UNSTORED.items() if name not in run["settings"]})
        base = base.continuing({"rate_if_zero": settings_of_run(run["settings"]).get("rate_if_zero")})
    earlier = {name: run["settings"] for (name, _), run in done.items() if GAIN in run["settings"]}
    if not earlier:
        return base
    warnings.warn(f"The finished runs used an earlier release's steering rule. {_NEW_FOLDER}", stacklevel=2)
    return base.continuing(earlier.get(DEFAULT) or {"kinds": next(iter(earlier.values())).get("kinds")})


def warn_of_older_defaults(reused: Runs) -> None:
    """Runs without scores by groups of rows date from before the default ended with a temperature."""
    defaults = [run for (name, _), run in reused.items() if name == DEFAULT]
    if any(not run["scores"][UNIFORM].get("without_group") for run in defaults):
        warnings.warn(f"The runs of `default` used an earlier rule and no temperature. {_NEW_FOLDER}", stacklevel=2)
