"""Patched Transformers classes, and how they save and load."""
