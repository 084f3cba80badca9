"""The Accelerate training script: settings, the loop, checkpoints and what a run leaves behind."""
