"""The one loop, and what is written once around it: progress, checkpoints and sweeps."""
