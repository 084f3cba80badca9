"""A model in a folder or on the Hub: `load`, what lies beside a run's stock weights, and whose weights those are."""
