"""Token skipping: between blocks, a token scorer picks the tokens that the model goes on to compute.

`fit.py`, `method.py` and `calls.py` build on the rest of the package, so they are not imported here.
"""

from .attach import all_tokens, attach, attach_stored, detach, drop_patches_in_loop, scorers_of
from .backbones import SLOT
from .config import SkipConfig
from .refusals import config_for
from .scorers import TokenScorers

__all__ = [
    "SLOT",
    "SkipConfig",
    "TokenScorers",
    "all_tokens",
    "attach",
    "attach_stored",
    "config_for",
    "detach",
    "drop_patches_in_loop",
    "scorers_of",
]
