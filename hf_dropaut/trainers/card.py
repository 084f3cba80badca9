"""A steered run's summary in the model card that a trainer or PEFT writes."""

import re
from pathlib import Path

from ..files import atomic_write

_START = "<!-- hf_dropaut -->"
_END = "<!-- /hf_dropaut -->"


def add_to_card(folder: str | Path, summary: str) -> None:
    """Put a run's summary at the end of the folder's card, in place of any earlier one."""
    card = Path(folder, "README.md")
    if not card.is_file():
        return
    text = re.sub(f"{_START}.*?{_END}", "", card.read_text(encoding="utf-8"), flags=re.DOTALL).rstrip()
    quoted = "\n".join(f"    {line}" for line in summary.splitlines())
    section = f"{_START}\n## What hf_dropaut did\n\nThis run used `hf_dropaut.steer`.\n\n{quoted}\n{_END}"
    with atomic_write(card) as draft:
        draft.write_text(f"{text}\n\n{section}\n", encoding="utf-8")
