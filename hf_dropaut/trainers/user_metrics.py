"""A trainer's `compute_metrics` on two versions of the logits, from one pass over the data."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import EvalPrediction, Trainer

from ..methods.run import Metrics
from .attributes import figures_kept, replaced


def metrics_with(trainer: Trainer, dataset: Any, change: Callable[[Tensor], Tensor]) -> tuple[Metrics, Metrics]:
    """The metrics of the logits as they are, and after `change`. No callback or tracker hears of the pass."""
    preprocess = trainer.preprocess_logits_for_metrics or (lambda logits, labels: logits)
    calls: list[tuple[EvalPrediction, dict[str, Any]]] = []  # one, or one a batch under `batch_eval_metrics`

    def both_versions(outputs: Any, labels: Any) -> tuple[Any, Any]:
        logits, *others = outputs if isinstance(outputs, tuple | list) else [outputs]
        changed = change(logits) if logits.is_floating_point() else logits
        return preprocess(outputs, labels), preprocess((changed, *others) if others else changed, labels)

    def record(prediction: EvalPrediction, **options: Any) -> Metrics:
        calls.append((prediction, options))
        return {}

    with (
        figures_kept(trainer),
        replaced(trainer, "preprocess_logits_for_metrics", both_versions),
        replaced(trainer, "compute_metrics", record),
        replaced(trainer, "is_in_train", True),  # or `bf16_full_eval` would cast the weights
        replaced(trainer.callback_handler, "callbacks", []),
    ):
        trainer.evaluation_loop(trainer.get_test_dataloader(dataset), "Evaluation", prediction_loss_only=False)

    def metrics_of(version: int) -> Metrics:
        metrics = None
        for both, options in calls:
            one = EvalPrediction(both.predictions[version], both.label_ids, both.inputs, both.losses)
            metrics = trainer.compute_metrics(one, **options)
        return dict(metrics or {})

    after = metrics_of(1)  # first, since the function may keep what it found last
    return metrics_of(0), after
