"""Which of a trainer's metrics decides a comparison, and which way is better."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import DropAutError

if TYPE_CHECKING:
    from transformers import Trainer

ACCURACY = "accuracy"
LOG_LOSS = "log-loss"
LOSS = "loss"

# Whole names, without their case and their punctuation.
_HIGHER_IS_BETTER = (
    *("accuracy", "acc", "balancedaccuracy", "overallaccuracy", "exactmatch", "precision", "recall"),
    *("f1", "f1score", "macrof1", "microf1", "weightedf1", "f1macro", "f1micro", "f1weighted", "overallf1"),
    *("auc", "rocauc", "auroc", "mcc", "matthewscorrelation", "pearson", "pearsonr", "spearman", "spearmanr", "r2"),
    *("bleu", "rouge1", "rouge2", "rougel", "rougelsum", "meaniou"),
)
_LOWER_IS_BETTER = (
    *("loss", "logloss", "nll", "perplexity", "ppl", "error", "errorrate", "wer", "cer", "ece", "brier"),
    *("mse", "rmse", "mae", "mape", "meansquarederror", "rootmeansquarederror", "meanabsoluteerror"),
)


@dataclass(frozen=True)
class MetricChoice:
    """What the call and the trainer's arguments say about the metric."""

    asked: str | None = None  # the call's `metric`
    asked_greater: bool | None = None  # the call's `greater_is_better`
    for_best_model: str | None = None  # picks the trainer's best checkpoint, by the name that `compute_metrics` gives
    for_best_model_greater: bool | None = None  # the trainer's `greater_is_better`

    @classmethod
    def of(cls, trainer: "Trainer", asked: str | None, asked_greater: bool | None) -> "MetricChoice":
        name = trainer.args.metric_for_best_model
        if name is not None:
            name = name.removeprefix("eval_")
            sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, Mapping) else ()
            name = min((name.removeprefix(f"{key}_") for key in sets), key=len, default=name)
        return cls(asked, asked_greater, name, trainer.args.greater_is_better)

    def choose(self, names: Sequence[str]) -> tuple[str, bool]:
        """Return the metric and whether greater is better. `names` has the trainer's own metrics first."""
        name = self._choose_name(names)
        return name, self._is_greater_better(name)

    def _choose_name(self, names: Sequence[str]) -> str:
        if self.asked is not None:
            for name in (self.asked, self.asked.removeprefix("eval_")):
                if name in names:
                    return name
            choices = ", ".join(names)
            raise DropAutError(f"metric={self.asked!r} is not among this trainer's metrics. Choose from {choices}.")
        # The loss picks the best checkpoint by default, so that is no sign of what the user cares for.
        if self.for_best_model and self.for_best_model != LOSS and self.for_best_model in names:
            return self.for_best_model
        whole = [name for name in names if name != LOSS and not {"precision", "recall"} & set(_words(name))]
        return (whole or names)[0]

    def _is_greater_better(self, name: str) -> bool:
        if self.asked_greater is not None:
            return self.asked_greater
        bare_name = "".join(_words(name))
        question = f"Pass greater_is_better=True or False to compare, or choose another metric= than {name!r}."
        if name == self.for_best_model and self.for_best_model_greater is not None:
            # Transformers fills in True for any name but a loss's, and leaves no sign that it did.
            if self.for_best_model_greater and bare_name.endswith(_LOWER_IS_BETTER):
                raise DropAutError(
                    f"The trainer's arguments say that a greater {name} is better, which may be only their default. "
                    f"{question}"
                )
            return self.for_best_model_greater
        if bare_name not in _HIGHER_IS_BETTER + _LOWER_IS_BETTER:
            raise DropAutError(f"Nothing says whether a greater {name} is better. {question}")
        return bare_name in _HIGHER_IS_BETTER


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())
