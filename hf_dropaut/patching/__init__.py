"""Models that keep their dropout layers: patching them, saving and loading them, and the papers' networks."""
