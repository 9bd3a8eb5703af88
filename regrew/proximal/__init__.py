"""Transforms that turn loss gradients into updates, with a regularizer's proximal map."""

from regrew.proximal.acceleration import fista
from regrew.proximal.averaging import dual_averaging
from regrew.proximal.transform import proximal

__all__ = ["dual_averaging", "fista", "proximal"]
