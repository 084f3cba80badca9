"""The folder of a run: its files, whose they are, its lock, and a full disk."""
