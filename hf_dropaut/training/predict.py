"""`predict`: classifying texts or image files with a saved model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState

from ..batches import class_scores, logits_of, run
from ..data.files import MAX_TEXT_CHARACTERS
from ..data.images import open_image
from ..errors import DropAutError
from ..inference import mc_predict
from .build import load_classifier, takes_images, token_limit

BATCH_SIZE = 16


def predict(
    name: str,
    inputs: Sequence[str],
    *,
    pairs: Sequence[str] | None = None,
    samples: int | None = None,
    mean: str = "arithmetic",
) -> Iterator[dict[str, Any]]:
    """For each input, its label and every class's probability; with `samples`, by Monte Carlo, with uncertainties."""
    if not inputs:
        raise DropAutError("There is nothing to classify. Give texts or image files after the model.")
    if pairs is not None and len(pairs) != len(inputs):
        raise DropAutError(f"--text_pair has {len(pairs)} texts for {len(inputs)} inputs. Give one for each.")
    if max(map(len, [*inputs, *(pairs or ())])) > MAX_TEXT_CHARACTERS:
        raise DropAutError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
    model, processor = load_classifier(name)
    model.to(PartialState().device)
    for start in range(0, len(inputs), BATCH_SIZE):
        chunk = slice(start, start + BATCH_SIZE)
        batch = _encode(model.config, processor, inputs[chunk], pairs and pairs[chunk])
        if samples is None:
            with torch.no_grad():
                probabilities, extra = class_scores(logits_of(run(model, batch)[0])).softmax(-1), {}
        else:
            result = mc_predict(model, batch, samples=samples, mean=mean)
            probabilities = result.probabilities
            extra = {"predictive_entropy": result.predictive_entropy, "mutual_information": result.mutual_information}
        for row, (text, values) in enumerate(zip(inputs[chunk], probabilities.tolist(), strict=True)):
            by_label = {model.config.id2label.get(index, str(index)): value for index, value in enumerate(values)}
            label = max(by_label, key=by_label.__getitem__)
            uncertainties = {key: float(value[row]) for key, value in extra.items()}
            yield {"input": text, "label": label, "score": by_label[label], **uncertainties, "probabilities": by_label}


def _encode(config: Any, processor: Any, inputs: Sequence[str], pairs: Sequence[str] | None) -> Any:
    if takes_images(config):
        return processor(list(map(open_image, inputs)), return_tensors="pt")
    limit = token_limit(config, None) if processor.model_max_length > MAX_TEXT_CHARACTERS else None  # if it states none
    texts = [[text.strip() for text in column] for column in (inputs, pairs) if column]
    return processor(*texts, truncation=True, max_length=limit, padding=True, return_tensors="pt")
