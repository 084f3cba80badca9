"""A saved model as other people get it: exports, and uploads to the Hub."""
