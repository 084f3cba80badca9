"""A classifier's last linear layer: finding it, and reading what goes through it."""

from .finding import why_not_change_head

__all__ = ["why_not_change_head"]
