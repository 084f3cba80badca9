"""What the names in --methods mean."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..errors import DropAutError
from ..layers.config import NETWORK_VARIANTS
from ..training.settings import TrainSettings

GRID, CONCRETE, DEFAULT = "grid", "concrete", "default"
GRID_METHODS = tuple(f"fixed-{rate}" for rate in (0, 0.1, 0.3, 0.5, 0.7))
UNIFORM, SCALE, MONTE_CARLO = "", "scale", "mc"  # ways of predicting, written after a plus sign
HELP = (
    "default (these settings), grid (the best on validation of fixed-0, 0.1, 0.3, 0.5 and 0.7), fixed-RATE, level, "
    "dropaut, units, bottleneck, paper[-VARIANT][-train] and concrete. Add +scale for scale vectors, or +mc for "
    "Monte Carlo inference"
)
_PAPER = re.compile(rf"paper(?:-({'|'.join(NETWORK_VARIANTS)}))?(-train)?")
_FIXED = re.compile(r"fixed-(0(?:\.\d+)?)")


def parse(method: str) -> tuple[str, str]:
    """How to train, and how to predict."""
    training, _, inference = method.partition("+")
    if inference not in (UNIFORM, SCALE, MONTE_CARLO):
        raise DropAutError(f"--methods {method}: only +scale or +mc can follow a name.")
    return training, inference


def runs_for(methods: Sequence[str]) -> dict[str, set[str]]:
    """The models to train for each seed, each with the ways of predicting that it is scored by."""
    runs: dict[str, set[str]] = {}
    for training, inference in map(parse, methods):
        for name in GRID_METHODS if training == GRID else [training]:
            runs.setdefault(name, {UNIFORM}).add(inference)
    return runs


def settings_for(training: str, base: TrainSettings) -> TrainSettings:
    """`base` with this kind of dropout. The sites stay, and so does a constraint where it has a meaning."""
    steered = replace(base, dropaut_mode="steered", scaling=None)
    if training == DEFAULT:
        return base
    if training in (*NETWORK_VARIANTS, "level"):
        return replace(steered, variant=training)
    if match := _PAPER.fullmatch(training):
        scaling = "train" if match[2] else "test"
        return replace(base, variant=match[1] or "bottleneck", dropaut_mode="paper", scaling=scaling, drop_rate=None)
    if (match := _FIXED.fullmatch(training)) or training == CONCRETE:
        return replace(steered, variant="fixed", drop_rate=float(match[1]) if match else 0.1, constraint=None)
    raise DropAutError(f"--methods {training} is unknown. Choose from {HELP}.")
