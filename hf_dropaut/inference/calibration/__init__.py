"""Temperature scaling (Guo et al. 2017), folded into the last linear layer so that the model stays stock."""
