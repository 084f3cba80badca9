"""A classifier's last linear layer: finding it, reading what goes through it, and giving a new one a start."""

from .finding import why_not_change_head
from .start import HeadStart, start_head, why_not_start_head

__all__ = ["HeadStart", "start_head", "why_not_change_head", "why_not_start_head"]
