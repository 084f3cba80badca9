"""What a classifier's head is given on labelled batches."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...heads.finding import UnsuitableHeadError
from ...heads.reading import classes_of, run_to_head
from ...heads.sample import Batch, spread

MAX_PREDICTIONS = 16_384  # in each process. A tagger makes one for each word.


@dataclass(frozen=True)
class Features:
    """The inputs of the layer `head` in fp32 on the CPU, as (predictions, width), and the true classes."""

    head: str
    inputs: Tensor
    labels: Tensor
    rows: int


def read_features(model: nn.Module, batches: Iterable[Batch], check: Callable[[Any], None]) -> Features | None:
    """None if there are no batches. `check` is shown the head once it is found, and may end the pass by raising."""
    head = None
    seen: list[Tensor] = []
    inputs = []
    classes = []
    rows = 0
    room = MAX_PREDICTIONS
    with ExitStack() as hooks:
        for batch in batches:
            if room <= 0:  # a loader is still read to its end
                continue
            if head is None:
                head, _, _ = run_to_head(model, batch, None)
                layer = model.get_submodule(head)
                check(layer)
                hooks.enter_context(layer.register_forward_hook(lambda _, args, output: seen.extend(args[:1])))
            _, logits, labels = run_to_head(model, batch, head)
            labels = classes_of(logits, labels).flatten()
            if not seen or seen[0].shape[:-1].numel() != len(labels):
                raise UnsuitableHeadError("the last layer does not get one vector for each label")
            labelled = (labels >= 0).nonzero()[:, 0]
            labelled = labelled[spread(len(labelled), room)]
            vectors = seen.pop().reshape(len(labels), -1)  # in a model that is spread out, not where the logits are
            inputs.append(vectors[labelled.to(vectors.device)].to("cpu", torch.float32))
            classes.append(labels[labelled].cpu())
            rows += len(logits)
            room -= len(labelled)
    return None if head is None else Features(head, torch.cat(inputs), torch.cat(classes), rows)
