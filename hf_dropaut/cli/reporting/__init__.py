"""Model cards, plots, the folders that hold them, and uploads to the Hub."""
