"""A classifier's last linear layer: finding it, and reading what goes through it."""
