"""Steering in the Transformers `Trainer` and its subclasses."""
