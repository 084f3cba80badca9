"""Passing a run's card on to its export or its repository. The user may have edited it, so it is never rewritten."""

import json
import re
from pathlib import Path

import yaml
from huggingface_hub.repocard import metadata_load, metadata_save

from hf_dropaut.errors import DropAutError, brief
from hf_dropaut.patching.hub_card import INSTALL

from .card import IMPORT_LINE, PLACEHOLDER, literal

# The paragraph on loading, in every wording that a stored card may have.
_LOADING_NOTE = re.compile(
    r"^This (is the trainable model|architecture is not part of Transformers|is a stock Transformers model), "
    r"and loading it needs (the hf_dropaut|no other) package\."
    r"( Any scale vectors are already folded into its weights\. `dropaut\.safetensors` "
    r"(lists them and the rates, for reference only|holds them and the rates, for hf_dropaut)\.)?"
    rf"( {re.escape(INSTALL)})?",
    re.MULTILINE,
)
_PIPELINE_SNIPPET = re.compile(
    rf"^(```python\n)(?:{re.escape(IMPORT_LINE)}\n)?(?=(from PIL import Image\n)?from transformers import pipeline\n)",
    re.MULTILINE,
)


def copy_card(
    source: Path, target: Path, *, note: str, needs_package: bool, name: str, repo: str | None, licence: str | None
) -> None:
    """Copy the card, and change only our own words on how to load the model, its name and its licence.

    `note` is the paragraph on loading. `name` is the one that we gave the model, which a repository's replaces.
    """
    try:
        text = source.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DropAutError(f"{source} is not in UTF-8, which the Hub needs. Save it in that encoding.") from None
    new_name = repo.rpartition("/")[2] if repo else name
    first_line = f"{IMPORT_LINE}\n" if needs_package else ""
    text = _LOADING_NOTE.sub(lambda _: note, text)
    text = _PIPELINE_SNIPPET.sub(lambda match: match[1] + first_line, text)
    text = text.replace(json.dumps(PLACEHOLDER), json.dumps(repo or PLACEHOLDER))
    text = text.replace(f"\n# {literal(name)}\n", f"\n# {literal(new_name)}\n")
    target.write_text(text, encoding="utf-8")
    if not (repo or licence):
        return
    try:
        metadata = metadata_load(target) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise DropAutError(f"{source}: correct the YAML at its top, which cannot be read: {brief(error)}") from None
    for entry in metadata.get("model-index") or ():
        if isinstance(entry, dict) and entry.get("name") == name:
            entry["name"] = new_name
    if licence:
        metadata["license"] = licence
    metadata_save(target, metadata)
