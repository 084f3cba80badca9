"""One module for each command, whose `main` parses arguments, calls the library and prints."""
