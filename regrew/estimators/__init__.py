"""Estimators: optax transforms that sample with `key=` and add −∇J to the updates."""
