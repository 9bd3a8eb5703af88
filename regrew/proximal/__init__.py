"""Transforms that turn loss gradients into updates, with a regularizer's proximal map."""

from regrew.proximal.transform import proximal

__all__ = ["proximal"]
