"""What a run keeps of its validation rows for `predict --coverage` and `--samples`: some scores, and no text."""

from typing import Any

import numpy as np
import torch
from torch import nn

from hf_dropaut.inference.conformal import thresholds

from ..data.batching import load_batches, ordered_batches
from ..tasks import regression
from .finish import PROBE_EXAMPLES
from .setup import Data

PROBE_SAMPLES = 8


def describe_errors(model: nn.Module, data: Data, rows: np.ndarray, batch_size: int) -> dict[str, Any] | None:
    """The entry "conformal" of results.json. `rows` are the task's figures for the validation examples."""
    if not data.task.has_coverage:
        return None
    described: dict[str, Any] = {"rows": len(rows), "thresholds": thresholds(data.task.misses(rows))}
    if data.task is regression.TASK:
        count = len(data.validation.labels)
        probe = np.linspace(0, count - 1, min(count, PROBE_EXAMPLES)).astype(int)
        batches = load_batches(data.validation, ordered_batches(data.validation, batch_size, probe))
        variances = [regression.sampled_variances(model, batch, PROBE_SAMPLES) for batch in batches]
        described["sample_variance"] = float(torch.cat(variances).mean())
    return described
