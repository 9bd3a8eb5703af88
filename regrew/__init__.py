"""Maximize E[R] − G in JAX."""
