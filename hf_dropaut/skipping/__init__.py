"""Token skipping: between blocks, a DropAut network picks the tokens that the model goes on to compute."""

from .networks import SkipNetworks
from .plan import Plan
from .refusals import plan_for, why_not
from .skipper import SLOT, all_tokens, attach, detach, networks_of

__all__ = [
    "SLOT",
    "Plan",
    "SkipNetworks",
    "all_tokens",
    "attach",
    "detach",
    "networks_of",
    "plan_for",
    "why_not",
]
