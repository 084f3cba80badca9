"""The end of a steered run: a temperature for a classifier, and a few lines for the model card."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import brief
from ..heads import why_not_change_head
from ..inference.calibration import calibrate

_START = "<!-- hf_dropaut -->"
_END = "<!-- /hf_dropaut -->"


def calibrated(model: nn.Module, batches: Iterable[Any] | None) -> str | None:
    """Fit a temperature, and say so in a sentence. None for a model that cannot have one."""
    if why_not_change_head(model):
        return None
    if batches is None:
        return "No temperature was fitted, since no examples are held out."
    try:
        return str(calibrate(model, batches))
    except Exception as error:  # batches that only the user's loss can read must not cost them the finished run
        return f"No temperature was fitted ({type(error).__name__}: {brief(error, 120)})."


def add_to_card(folder: str | Path, summary: str) -> None:
    """Put a run's summary at the end of the folder's card, in place of any earlier one."""
    card = Path(folder, "README.md")
    if not card.is_file():
        return
    text = re.sub(f"{_START}.*?{_END}", "", card.read_text(encoding="utf-8"), flags=re.DOTALL).rstrip()
    quoted = "\n".join(f"    {line}" for line in summary.splitlines())
    section = f"{_START}\n## Dropout and calibration\n\nThis run used `hf_dropaut.steer`.\n\n{quoted}\n{_END}"
    partial = card.with_suffix(".partial")
    partial.write_text(f"{text}\n\n{section}\n", encoding="utf-8")
    partial.replace(card)
