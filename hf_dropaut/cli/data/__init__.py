"""From a Hub id or a user's files to batches."""
