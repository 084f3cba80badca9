"""The steering rule, as arithmetic: from two losses to one strength between 0 and 1.

Every speed is per share of the run, so that 200 steps and 200,000 behave alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

INTEGRAL_GAIN = 30.0
PROPORTIONAL_GAIN = 1.0
SMOOTHING = 0.03  # the share of the run that the losses are averaged over
SPEED = 4.9  # the strength moves by at most this much over a whole run's length, or 0.147 over 3% of it
LONGEST = 0.01  # an update counts for no greater share of the run, or short runs would oscillate
FEWEST_STEPS = 5  # but the speed limit allows for this many steps, up to four times that share
LEAST_FALL = 0.2  # of the first loss: until the loss has fallen this far, the gap is measured against that
# In standard errors of one update; see `_evidence`.
PROOF = 4.0
STRONGEST = 3.0
SLACK = 1.0
SLACK_AFTER_A_FALL = 0.25
REAL_FALL = 1.75
PLAIN_GAP = 0.5  # a gap that counts even if the training loss has not fallen


@dataclass(frozen=True)
class State:
    strength: float = 0.0
    integral: float = 0.0
    evidence: float = 0.0  # that the model overfits. Once it passes PROOF, it stays.
    updates: int = 0
    first: float = 0.0  # the training loss at the start
    train: float = 0.0  # smoothed, as is `held_out`
    held_out: float = 0.0
    difference: float = 0.0  # the latest held-out loss minus its training loss
    variance: float = 0.0  # of one such difference

    def at(self, strength: float) -> "State":
        """This state with a strength that was set from outside."""
        return replace(self, strength=strength, integral=strength, evidence=PROOF if strength else self.evidence)


def interval(total_steps: int) -> int:
    """Steps between updates. A held-out batch costs a third of a step: 8% at every 4, 2% at 16 and 0.5% at 64."""
    return max(min(total_steps // 100, 16), min(total_steps // 400, 64), 4)


def gap(first: float, train: float, held_out: float) -> float:
    """The share of the training loss's fall that held-out data did not get: Efron's relative overfitting rate."""
    fall = max(first - train, LEAST_FALL * abs(first), 1e-12)
    return min(max((held_out - train) / fall, -1.0), 1.0)


def is_usable(loss: float) -> bool:
    """Whether a loss is finite, and small enough to be squared."""
    return abs(loss) < 1e30


def update(state: State, losses: Sequence[float], held_out: float, steps: int, total_steps: int) -> State:
    """The state after `steps` more steps with these training losses (with noise) and a held-out loss (without)."""
    losses = list(filter(is_usable, losses))
    if not (losses and is_usable(held_out)):
        return state
    train = fmean(losses)
    share = min(steps / total_steps, 1.0)
    if not state.updates:
        state = replace(state, train=train, held_out=held_out, difference=held_out - train)
    weight = min(share / SMOOTHING, 0.5)
    state = replace(
        state,
        updates=state.updates + 1,
        train=state.train + weight * (train - state.train),
        held_out=state.held_out + weight * (held_out - state.held_out),
        difference=held_out - train,
        variance=_variance(state, losses, held_out - train),
    )
    if state.evidence < PROOF:
        state = replace(state, evidence=_evidence(state))
    if state.evidence < PROOF:
        return state
    error = gap(state.first, state.train, state.held_out)
    integral = _clamp(state.integral + INTEGRAL_GAIN * error * min(share, LONGEST), 0, 1)
    wanted = _clamp(integral + PROPORTIONAL_GAIN * error, 0, 1)
    limit = SPEED * min(share, _clamp(FEWEST_STEPS / total_steps, LONGEST, 4 * LONGEST))
    return replace(state, integral=integral, strength=_clamp(wanted, state.strength - limit, state.strength + limit))


def _variance(state: State, losses: Sequence[float], difference: float) -> float:
    """From successive differences, which a trend hardly disturbs: of the steps' losses, or else of the updates'."""
    latest = (difference - state.difference) ** 2 / 2
    if len(losses) > 1:
        latest = max(latest / 2, fmean((a - b) ** 2 for a, b in pairwise(losses)) / 2 * (1 + 1 / len(losses)))
    return state.variance + max(1 / (state.updates + 1), 0.2) * (latest - state.variance)


def _evidence(state: State) -> float:
    """Page's cumulative sum. Batches differ by chance, and so do two small sets, and neither is overfitting.

    So the training loss must have fallen, and the held-out loss must stay above it by more than the noise.
    """
    error = math.sqrt(state.variance) + 1e-12
    score = min(state.difference / error, STRONGEST)
    has_fallen = state.first - state.train > REAL_FALL * error
    if not has_fallen and gap(state.first, state.train, state.held_out) < PLAIN_GAP:
        return 0.0
    return max(state.evidence + (2 * (score - SLACK_AFTER_A_FALL) if has_fallen else score - SLACK), 0.0)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
