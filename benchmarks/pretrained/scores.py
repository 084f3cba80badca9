"""The scores of the pretrained benchmark. They share no code with the package that they judge."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.pretrained.tasks import ANSWERS, IGNORED, TAGS, VALUES, Prepared, Row

BINS = 15
OUTSIDE = 0  # the tag "O". Each type of entity then has an odd tag that begins it, and the next one inside it.


@dataclass(frozen=True)
class Predictions:
    """A row for each labelled example or word. For a language model, `outputs` has each token's loss."""

    outputs: Tensor
    labels: Tensor


@torch.no_grad()
def predict(prepared: Prepared, rows: list[Row], form: str) -> Predictions:
    model = prepared.model.eval()
    device = next(model.parameters()).device
    rows = sorted(rows, key=lambda row: len(row.get("input_ids", ())))
    size = 4 if form == ANSWERS else 32
    outputs, targets = [], []
    for start in range(0, len(rows), size):
        batch = {name: value.to(device) for name, value in prepared.collator(rows[start : start + size]).items()}
        logits, labels = model(**batch)["logits"].float(), batch["labels"]
        if form == ANSWERS:
            logits, labels = logits[:, :-1], labels[:, 1:]
        logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
        outputs.append(cross_entropy(logits, labels, reduction="none") if form == ANSWERS else logits)
        targets.append(labels)
    return Predictions(torch.cat(outputs).cpu(), torch.cat(targets).cpu())


def score(found: Predictions, form: str) -> float:
    """Perplexity, or else in percent: Pearson's correlation, entity F1 or accuracy."""
    if form == ANSWERS:
        return math.exp(found.outputs.mean())
    if form == VALUES:
        return 100 * float(torch.corrcoef(torch.stack([found.outputs[:, 0], found.labels]))[0, 1])
    if form == TAGS:
        predicted, true = _entities(found.outputs.argmax(1).tolist()), _entities(found.labels.tolist())
        return 200 * len(predicted & true) / (len(predicted) + len(true))
    return 100 * float((found.outputs.argmax(1) == found.labels).float().mean())


def log_loss(found: Predictions, temperature: float = 1.0) -> float:
    return float(cross_entropy(found.outputs / temperature, found.labels))


def calibration_error(found: Predictions, temperature: float = 1.0) -> float:
    confidence, predicted = (found.outputs / temperature).softmax(1).max(1)
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    return float(bins.bincount(confidence - (predicted == found.labels).float()).abs().sum() / len(bins))


def best_temperature(found: Predictions) -> float:
    return min(torch.logspace(-1, 1, 201).tolist(), key=lambda temperature: log_loss(found, temperature))


def _entities(tags: list[int]) -> set[tuple[int, int, int]]:
    """Each entity's first word, last word and type."""
    entities: list[tuple[int, int, int]] = []
    for position, tag in enumerate(tags):
        kind = (tag + 1) // 2
        if tag % 2 == 0 and entities and entities[-1][1:] == (position - 1, kind):
            entities[-1] = (entities[-1][0], position, kind)
        elif tag != OUTSIDE:
            entities.append((position, position, kind))
    return set(entities)
