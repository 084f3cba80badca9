"""What the names in --methods mean."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace

from hf_dropaut.errors import DropAutError
from hf_dropaut.layers.config import NETWORK_VARIANTS

from ..training.settings import DropoutSettings, TrainSettings

STOCK = "stock"
DEFAULT = "default"
GRID = "grid"
STRENGTHS = "strengths"
OPTUNA = "optuna"
CONCRETE = "concrete"
GRID_METHODS = tuple(f"fixed-{rate}" for rate in (0, 0.1, 0.3, 0.5, 0.7))
# A search is its best member on validation data, at the cost of them all.
SEARCHES = {
    GRID: GRID_METHODS,
    STRENGTHS: tuple(f"strength-{strength}" for strength in (0, 0.25, 0.5, 0.75, 1)),
    OPTUNA: tuple(f"trial-{number}" for number in range(10)),
}
# Ways of predicting, written after a plus sign.
UNIFORM = ""
SCALE = "scale"
MONTE_CARLO = "mc"
HELP = (
    "stock (the untouched model), default (these settings, a head start and a temperature), "
    "grid (the best on validation of fixed-0, 0.1, 0.3, 0.5 and 0.7), fixed-RATE, strengths "
    "(the best of strength-0, 0.25, 0.5, 0.75 and 1), strength-S, optuna (ten trials over the kinds' rates), level, "
    "dropaut, units, bottleneck, paper[-VARIANT][-train] and concrete. Add +scale for scale vectors, or +mc for "
    "Monte Carlo inference"
)
_PAPER = re.compile(rf"paper(?:-({'|'.join(NETWORK_VARIANTS)}))?(-train)?")
_FIXED = re.compile(r"fixed-(0(?:\.\d+)?)")
_STRENGTH = re.compile(r"strength-(0(?:\.\d+)?|1(?:\.0)?)")


def parse(method: str) -> tuple[str, str]:
    """How to train, and how to predict."""
    training, _, inference = method.partition("+")
    if inference not in (UNIFORM, SCALE, MONTE_CARLO):
        raise DropAutError(f"--methods {method}: only +scale or +mc can follow a name.")
    if training in SEARCHES[OPTUNA]:
        raise DropAutError(f"--methods {method}: a trial depends on those before it. Use optuna.")
    return training, inference


def members(training: str) -> Sequence[str]:
    return SEARCHES.get(training, [training])


def runs_for(methods: Sequence[str]) -> dict[str, set[str]]:
    """The models to train for each seed, each with the ways of predicting that it is scored by."""
    runs: dict[str, set[str]] = {}
    for training, inference in map(parse, methods):
        for name in members(training):
            runs.setdefault(name, {UNIFORM}).add(inference)
    return runs


def settings_for(training: str, base: TrainSettings) -> TrainSettings:
    """`base` with this kind of dropout. The sites stay, as do kinds and a constraint where they have a meaning."""
    if training == DEFAULT:
        return base
    base = replace(base, skip_tokens="no")  # a rival reads all tokens, or the time that skipping saves would not show
    steered = replace(base, dropaut_mode="steered", scaling=None)
    unsteered = replace(base, kinds=None, strength=None)
    if training == STOCK:
        return replace(base, **asdict(DropoutSettings()))
    if training in (*NETWORK_VARIANTS, "level"):
        return replace(steered, variant=training)
    if (match := _STRENGTH.fullmatch(training)) or training in SEARCHES[OPTUNA]:
        return replace(steered, variant="level", drop_rate=None, strength=float(match[1]) if match else 1.0)
    if match := _PAPER.fullmatch(training):
        variant = match[1] or "bottleneck"
        scaling = "train" if match[2] else "test"
        return replace(unsteered, variant=variant, dropaut_mode="paper", scaling=scaling, drop_rate=None)
    if (match := _FIXED.fullmatch(training)) or training == CONCRETE:
        fixed = replace(unsteered, variant="fixed", dropaut_mode="steered", scaling=None, constraint=None)
        return replace(fixed, drop_rate=float(match[1]) if match else 0.1)
    raise DropAutError(f"--methods {training} is unknown. Choose from {HELP}.")
