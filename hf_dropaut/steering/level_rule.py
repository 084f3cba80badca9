"""The rule of version 0.1, which `gain=` selects. It moves the logit of the element rate by the latest losses."""

import math

GAIN = 1.6
STEERING_INTERVAL = 5  # optimiser steps between updates
TOLERANCE = 0.07  # a held-out loss up to 15% over the training loss is no reason for more dropout
NOISE_BUDGET = 8.0  # for the sum of rate / (1 - rate) over the sites: the relative variance that dropout adds


def held_out_size(batch_size: int) -> int:
    """Half a training batch: its forward pass then costs about 3% of the five steps before it."""
    return max(1, batch_size // 2)


def level_shift(train: float, held_out: float, gain: float) -> float:
    """What to add to the logit of every rate. It is 0 for losses that say nothing."""
    total = abs(held_out) + abs(train)
    return gain * ((held_out - train) / total - TOLERANCE) if 0 < total < math.inf else 0.0


def ceiling(sites: int) -> float:
    """The highest rate for a model with this many sites, since noise adds up from one to the next."""
    return NOISE_BUDGET / (NOISE_BUDGET + sites)
