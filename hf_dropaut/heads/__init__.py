"""A classifier's last linear layer: finding it, reading what goes through it, and giving a new one a start."""

from .finding import why_not_change_head

__all__ = ["why_not_change_head"]
