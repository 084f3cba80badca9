"""The card's section on its ONNX files. It is written afresh for each folder, so it never names a file that is gone."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Template

from hf_dropaut.onnx import FULL, QUANTIZED
from hf_dropaut.sites.resolve import TIMM_WRAPPER

from ..data.processors import takes_images, token_limit
from ..data.records import MAX_TEXT_CHARACTERS
from ..tasks import Task
from .card import PLACEHOLDER, literal, reads_pairs

_TEMPLATE = Path(__file__).with_suffix(".md")
_SECTION = re.compile(r"\n?<!-- hf_dropaut: onnx -->.*?<!-- /hf_dropaut: onnx -->\n?", re.DOTALL)
_AFTER_USAGE = re.compile(r"(?=\n## (?!Usage))|\Z")


def write_onnx_section(
    card: Path, task: Task, config: Any, processor: Any, results: Mapping[str, Any], repo: str | None
) -> None:
    """Describe the files that lie beside `card`."""
    text = _SECTION.sub("", card.read_text(encoding="utf-8"))
    if names := [name for name in (FULL, QUANTIZED) if (card.parent / name).is_file()]:
        section = Template(_TEMPLATE.read_text(encoding="utf-8")).render(
            literal=literal,
            export=results.get("onnx"),
            headline=task.headline,
            metric=task.metrics[task.headline],
            name=names[-1],
            has_data_file=(card.parent / f"{names[-1]}.data").is_file(),
            source=json.dumps(repo or PLACEHOLDER),
            is_timm=config.model_type == TIMM_WRAPPER,  # its processor gives only tensors
            is_on_hub=repo is not None,
            pairs=reads_pairs(results),
            max_length=None if takes_images(config) else _max_length(config, processor),
        )
        text = _AFTER_USAGE.sub(lambda _: f"\n{section}\n", text, count=1)
    card.write_text(text, encoding="utf-8")


def _max_length(config: Any, tokenizer: Any) -> int:
    return token_limit(config, None) if tokenizer.model_max_length > MAX_TEXT_CHARACTERS else tokenizer.model_max_length
