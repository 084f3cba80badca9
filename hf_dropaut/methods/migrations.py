"""Reading the steering states that earlier releases stored."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Formats 1 to 3 gave a site without dropout of its own one of these rates, which no steering had set.
UNSTEERED_RATES = (0.1, 0.01)


def head_start_of(sentence: str) -> dict[str, Any]:
    """Format 3 kept the head start as a sentence."""
    if started := re.search(r"probe of ([\d,]+) training rows", sentence):
        return {"rows": int(started[1].replace(",", "")), "reason": None}
    return {"rows": 0, "reason": sentence.removeprefix("The head starts as it came").strip(":. ")}


def upgrade_state(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "head_start": head_start_of(state["start"])} if state.get("start") else dict(state)


def upgrade_tensors(tensors: dict[str, Tensor], metadata: Mapping[str, str] | None) -> dict[str, Tensor]:
    """Format 3 kept the count of an adapter's mean in the file's metadata."""
    if metadata and "count" in metadata:
        return tensors | {"average_count": torch.tensor(int(metadata["count"]))}
    return tensors
