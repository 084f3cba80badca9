"""Which of a trainer's metrics decides a comparison, and which way is better."""

import re
from collections.abc import Sequence

from ..errors import DropAutError

ACCURACY = "accuracy"
LOSS = "loss"
_LOWER_IS_BETTER = re.compile(
    r".*loss(es)?|errors?|err|r?msl?e|nrmse|maes?|mase|medae|[sw]?mape|[wctde]er|perplexity|ppl|nll|ece|brier"
    r"|(cross)?entropy|kl|divergence|deviance|distance|cost|fid|bp[bc]|fpr|fnr|crps"
)


def choose_metric(names: Sequence[str], asked: str | None, for_best_model: str | None) -> str:
    """The one that was asked for; else the one that picks the best checkpoint; else the first that stands alone.

    `names` has the trainer's own metrics first, then accuracy if it applies, then the loss.
    """
    if asked is not None:
        found = next((name for name in (asked, asked.removeprefix("eval_")) if name in names), None)
        if found is None:
            raise DropAutError(f"metric={asked!r} is not among this trainer's metrics. Choose from {', '.join(names)}.")
        return found
    # The loss picks the best checkpoint by default, so that is no sign of what the user cares for.
    chosen = [name for name in names if name != LOSS and _is_named(name, for_best_model)]
    if chosen:
        return max(chosen, key=len)
    whole = [name for name in names if name != LOSS and not {"precision", "recall"} & set(_words(name))]
    return (whole or names)[0]


def is_greater_better(name: str, for_best_model: str | None, for_best_model_is_greater: bool | None) -> bool:
    """By the trainer's arguments where they say that less is better, and else by the name.

    Their True is no evidence: it is Transformers' default for every name that does not end in "loss".
    """
    if _is_named(name, for_best_model) and for_best_model_is_greater is False:
        return False
    words = _words(name)
    is_negated = "neg" in words  # as in scikit-learn's neg_mean_squared_error
    return is_negated or not any(_LOWER_IS_BETTER.fullmatch(word) for word in words)


def _is_named(name: str, for_best_model: str | None) -> bool:
    """That argument may start with "eval_", and with the name of one of several evaluation sets."""
    return for_best_model is not None and f"_{for_best_model}".endswith(f"_{name}")


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())
