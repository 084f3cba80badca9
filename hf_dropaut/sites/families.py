"""How data enter a model. That decides where token and input dropout go, and the family whose rates apply."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from ..layers.kinds import CONVOLUTIONAL, DENSE, INPUT, LANGUAGE, PATCHES, TEXT
from .modules import CONVOLUTIONS, is_linear, is_weighted, lookup, output_width, unadapted, walk
from .site import Site

_PATCH_EMBEDDING = re.compile(r"patch_?(embed(ding)?s?|embedder|proj(ection)?)\d*")
_NOT_WORDS = re.compile(r"pos|wpe|type|segment|relative|bias|query|queries|cls|class|mask|code")
_TOKEN_LEVEL = re.compile(r"ForTokenClassification|ForQuestionAnswering")


def family_of(model: nn.Module) -> str:
    """Models that predict something of each token are "language", and other models of words or sound are "text"."""
    modules = [module for _, module in walk(model)]
    attends = any(re.search("Att(entio)?n|Mixer", type(module).__name__) for module in modules)
    if _words(model):
        writes = any(_call(module, "get_output_embeddings") is not None for module in modules)
        return LANGUAGE if writes or any(_TOKEN_LEVEL.search(type(m).__name__) for m in modules) else TEXT
    if attends and _patches(model):
        return PATCHES
    if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in modules):
        return CONVOLUTIONAL
    return TEXT if attends else CONVOLUTIONAL if any(isinstance(m, nn.Conv1d) for m in modules) else DENSE


def entry_places(model: nn.Module) -> list[Site]:
    """The outputs of the word and patch embeddings, or else the input of the first layer.

    The first word is spared: classifiers read their result from it, and decoders park their attention on it.
    """
    places = [Site("", 0, path, "output", output_width(words), spared=1) for path, words in _words(model)]
    places += [
        Site("", 0, path, "output", output_width(layer), dim=1 if isinstance(layer, CONVOLUTIONS) else -1)
        for path, layer in _patches(model)
    ]
    if places:
        names = ["embeddings"] if len(places) == 1 else [site.path for site in places]
        return [replace(s, name=name, place="embedding") for s, name in zip(places, names, strict=True)]
    first = next((path for path, module in walk(model) if is_weighted(module)), None)
    return [Site(INPUT, 0, first, "input", 1, place="input")] if first else []


def _words(model: nn.Module) -> list[tuple[str, nn.Embedding]]:
    """What the model and its towers call their input embeddings, with all that share their weights."""
    tables = [(path, module) for path, module in walk(model) if isinstance(module, nn.Embedding)]
    declared = (unadapted(_call(module, "get_input_embeddings")) for _, module in walk(model))
    weights = {id(table.weight) for table in declared if isinstance(table, nn.Embedding)}
    found = [(path, table) for path, table in tables if id(table.weight) in weights]
    if not found:
        plausible = [(path, table) for path, table in tables if not _NOT_WORDS.search(path.rpartition(".")[2])]
        takes_words = getattr(model, "main_input_name", "input_ids") == "input_ids"
        found = sorted(plausible, key=lambda item: -item[1].num_embeddings)[:takes_words]
    used = [(path, table) for path, table in found if not path.endswith("shared")] or found  # that one is only a store
    return list({id(table): (path, table) for path, table in used}.values())


def _patches(model: nn.Module) -> list[tuple[str, Any]]:
    """The layer that makes patches. Its parent may already add the position, and later ones only merge patches."""
    for path, module in walk(model):
        is_named = _PATCH_EMBEDDING.fullmatch(path.rpartition(".")[2]) or "PatchEmbed" in type(module).__name__
        if is_named and (layers := [(inner, layer) for inner, layer in walk(module, path) if is_weighted(layer)]):
            return [next((item for item in layers if is_linear(item[1])), layers[-1])]
    return []


def _call(module: nn.Module, method: str) -> Any:
    with suppress(NotImplementedError, AttributeError, ValueError):  # what Transformers raises for "there is none"
        return getattr(module, method)()
    return None


def entry_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that are handed the data: word embeddings first, then patch embeddings, or else the first layer."""
    return [lookup(model, site.path) for site in entry_places(model)]
