"""Optuna's search over the rates of a model's kinds of dropout."""

from collections.abc import Mapping, Sequence

import optuna

RANDOM_TRIALS = 5  # before its estimator takes over
REACH = 1.5  # each rate is sought from 0 up to this multiple of its rate at full strength
HIGHEST = 0.9  # and no higher than this


def next_rates(max_rates: Mapping[str, float], merits: Sequence[float], seed: int) -> dict[str, float]:
    """The rates of the trial that follows those with these results. The search is replayed, so it needs no storage."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    space: dict[str, optuna.distributions.BaseDistribution] = {
        kind: optuna.distributions.FloatDistribution(0, min(REACH * max_rate, HIGHEST))
        for kind, max_rate in max_rates.items()
    }
    for merit in merits:
        study.tell(study.ask(space), merit)
    return {kind: round(rate, 3) for kind, rate in study.ask(space).params.items()}
