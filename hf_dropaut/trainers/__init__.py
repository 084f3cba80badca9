"""One adapter for each way to train. Each hands a `Steering` the losses, and the length and passes of the run."""
