"""Paired runs with and without steering, their intervals, and the verdict."""

from .interval import Difference, Estimate
from .paired import compare
from .verdict import Change, Verdict

__all__ = ["Change", "Difference", "Estimate", "Verdict", "compare"]
