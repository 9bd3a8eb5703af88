"""Convolutions as matrix products.

Inside a loop, XLA's CPU compiler runs the gradient of a convolution many times slower than outside one, and
every step of `train` is inside a loop. A product and its gradient are equally fast anywhere.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.types import Array

_CHANNELS_LAST = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
_as_products = contextvars.ContextVar("as_products", default=True)


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Convolutions that are traced in here stay convolutions, for a runtime other than XLA."""
    token = _as_products.set(False)
    try:
        yield
    finally:
        _as_products.reset(token)


def convolve(images: Array, kernel: Array, strides: Any, padding: Any, **options: Any) -> Array:
    """`jax.lax.conv_general_dilated` as flax calls it. On a CPU, a plain one in two dimensions is a product."""
    dilations = [*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ())]
    plain = set(dilations) <= {1} and options.get("feature_group_count", 1) == 1 and _as_products.get()
    if not (devices.on_cpu() and plain and options.get("dimension_numbers") == _CHANNELS_LAST):
        return jax.lax.conv_general_dilated(images, kernel, strides, padding, **options)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], strides, padding)

    # With each stride's pixels moved into the channels, the window moves one cell at a time, and has few cells.
    window = [-(-size // stride) for size, stride in zip(kernel.shape[:2], strides, strict=True)]
    outputs = [(images.shape[1 + i] + sum(padding[i]) - kernel.shape[i]) // strides[i] + 1 for i in range(2)]
    sizes = [(outputs[i] + window[i] - 1) * strides[i] for i in range(2)]
    edges = [(padding[i][0], sizes[i] - images.shape[1 + i] - padding[i][0], 0) for i in range(2)]
    cells = _in_cells(jax.lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *edges, (0, 0, 0)]), strides)
    kernel = jnp.pad(kernel, [(0, window[i] * strides[i] - kernel.shape[i]) for i in range(2)] + [(0, 0)] * 2)
    kernel = _in_cells(jnp.moveaxis(kernel, -1, 0), strides)
    patches = [cells[:, i : i + outputs[0], j : j + outputs[1]] for i in range(window[0]) for j in range(window[1])]
    return jnp.matmul(
        jnp.concatenate(patches, -1),
        kernel.reshape(len(kernel), -1).T,
        precision=options.get("precision"),
        preferred_element_type=options.get("preferred_element_type"),
    )


def _in_cells(images: Array, strides: Any) -> Array:
    """(batch, height, width, channels) -> (batch, height / stride, width / stride, stride² · channels)."""
    batch, height, width, _ = images.shape
    rows, columns = height // strides[0], width // strides[1]
    return images.reshape(batch, rows, strides[0], columns, -1).swapaxes(2, 3).reshape(batch, rows, columns, -1)


def intercept(call: Callable[..., Any], args: Any, keywords: Any, context: Any) -> Any:
    """For `flax.linen.intercept_methods`: gives `convolve` to each convolution that has no function of its own."""
    module = context.module
    if (getattr(module, "conv_general_dilated", 0), getattr(module, "conv_general_dilated_cls", 0)) == (None, None):
        object.__setattr__(module, "conv_general_dilated", convolve)  # a copy that flax made for this call
    return call(*args, **keywords)
