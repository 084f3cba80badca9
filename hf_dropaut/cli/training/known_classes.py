"""Training a classifier further: each class that it knows keeps its row of the head, whatever its new number."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import logging

# Below this share of a head's classes, and with most of the data's being new, the names agree by chance, as a few of
# CIFAR-100's do with ImageNet's. The whole head is then new.
_BY_CHANCE = 0.1


def match_classes(classes: Sequence[str], known: Sequence[str]) -> dict[int, int]:
    """For each of `classes` that is also `known`, its place there. A name in another case matches, failing its own."""
    places = {name.casefold(): place for place, name in enumerate(known)}
    places |= {name: place for place, name in enumerate(known)}
    matches = {index: places.get(name, places.get(name.casefold())) for index, name in enumerate(classes)}
    return {index: place for index, place in matches.items() if place is not None}


@torch.no_grad()
def keep_known_rows(model: Any, classes: Sequence[str], known: Sequence[str], load: Callable[[Any], Any]) -> None:
    """Give each known class its trained row, and each new one a row that the model's own initialiser has drawn.

    `load` gives the saved model for a config. That has the trained head if the number of classes is the saved one,
    and else a new head. So a second copy has whichever `model` lacks, and their shapes show which tensors are heads.
    With no name in common, nothing says what a row means, and `model` stays as it was loaded.
    """
    matches = match_classes(classes, known)
    is_trained = len(classes) == len(known)
    if not matches or (is_trained and list(matches.values()) == list(range(len(known)))):
        return
    if len(matches) <= len(classes) / 2 and len(matches) < _BY_CHANCE * len(known) and not is_trained:
        return
    config = copy.deepcopy(model.config)
    config.num_labels = len(known) + 1 if is_trained else len(known)
    others = _load_quietly(load, config).state_dict()
    for name, tensor in model.state_dict().items():
        if tensor.shape != others[name].shape:
            trained, new = (tensor.clone(), others[name]) if is_trained else (others[name], tensor)
            tensor.copy_(new[: len(classes)])
            tensor[list(matches)] = trained[list(matches.values())]


def _load_quietly(load: Callable[[Any], Any], config: Any) -> Any:
    """Transformers' report would be about a head that is not used."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        return load(config)
    finally:
        logging.set_verbosity(verbosity)
