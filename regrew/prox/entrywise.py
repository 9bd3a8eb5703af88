"""Convex maps that act on each entry alone.

Every argument is a number, an array that broadcasts to each leaf, or a tree like the parameters.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from regrew.core.types import Array, Tree
from regrew.prox import arguments
from regrew.prox.regularizer import Regularizer, entrywise
from regrew.prox.terms import Rule


def soft_threshold(x: Array, threshold: Array) -> Array:
    # The zero is selected rather than computed, so that a fused multiply-add cannot leave a residue.
    return jnp.where(jnp.abs(x) < threshold, 0, x - jnp.where(x < 0, -threshold, threshold))


def clip(x: Array, low: Array | float, high: Array | float) -> Array:
    """Clips, with a derivative of 1 on the bounds, where `jnp.clip` has ½."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def positive_part(x: Array) -> Array:
    return jnp.where(x < 0, 0, x)


_L1 = Rule(
    "l1",
    prox=lambda x, step, strength: soft_threshold(x, step * strength),
    value=lambda x, strength: strength * jnp.abs(x),
    slopes=lambda x, strength: (jnp.where(x > 0, strength, -strength), jnp.where(x < 0, -strength, strength)),
)


def l1(strength: Tree) -> Regularizer:
    """Returns Σ λᵢ|θᵢ|, which sets small entries to exactly zero.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.

    Returns:
        A `Regularizer`.

    >>> l1(0.5).prox([2.0, -0.2], step=1.0)
    Array([1.5, 0. ], dtype=float32)
    """
    return entrywise(_L1, strength=arguments.weights("strength", strength))


_SQUARED_L2 = Rule(
    "squared_l2",
    prox=lambda x, step, strength: x * (1 / (1 + step * strength)),
    value=lambda x, strength: strength * x**2 / 2,
    slopes=lambda x, strength: (strength * x,) * 2,
)


def squared_l2(strength: Tree) -> Regularizer:
    """Returns ½ Σ λᵢθᵢ², the ridge penalty.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.squared_l2(1.0).prox([2.0, 4.0], 1.0)
    Array([1., 2.], dtype=float32)
    """
    return entrywise(_SQUARED_L2, strength=arguments.weights("strength", strength))


def elastic_net(l1_strength: Tree, l2_strength: Tree) -> Regularizer:
    """Returns λ₁‖θ‖₁ + ½λ₂‖θ‖².

    Args:
        l1_strength: λ₁, as for `l1`.
        l2_strength: λ₂, as for `squared_l2`.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.elastic_net(1.0, 1.0).prox([3.0, 0.5], 1.0)
    Array([1., 0.], dtype=float32)
    """
    return l1(arguments.weights("l1_strength", l1_strength)) + squared_l2(arguments.weights("l2_strength", l2_strength))


_LINEAR = Rule(
    "linear",
    prox=lambda x, step, coefficients: x - step * coefficients,
    value=lambda x, coefficients: coefficients * x,
    slopes=lambda x, coefficients: (jnp.broadcast_to(coefficients, x.shape),) * 2,
)


def linear(coefficients: Tree) -> Regularizer:
    """Returns Σ cᵢθᵢ.

    Args:
        coefficients: c: a number, or a tree like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.linear([1.0, -2.0]).prox([0.0, 0.0], 1.0)
    Array([-1.,  2.], dtype=float32)
    """
    return entrywise(_LINEAR, coefficients=arguments.finite("coefficients", coefficients))


def _huber_value(x: Array, strength: Array, delta: Array) -> Array:
    inner = clip(x, -delta, delta)
    return strength * inner * (x - inner / 2)


def _huber_prox(x: Array, step: Array, strength: Array, delta: Array) -> Array:
    inner = x * (1 / (1 + step * strength))
    return jnp.where(jnp.abs(inner) <= delta, inner, x - step * strength * jnp.where(x < 0, -delta, delta))


_HUBER = Rule("huber", _huber_prox, _huber_value)


def huber(strength: Tree, delta: Tree = 1.0) -> Regularizer:
    """Returns λ Σ h(θᵢ), where h(x) is x²/2 up to |x| = δ and δ(|x| − δ/2) beyond.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.
        delta: δ, where the square gives way to a line.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.huber(1.0).prox([1.0, 5.0], 1.0)
    Array([0.5, 4. ], dtype=float32)
    """
    strength, delta = arguments.weights("strength", strength), arguments.positive("delta", delta)
    return entrywise(_HUBER, strength=strength, delta=delta)


_HINGE = Rule(
    "hinge",
    prox=lambda x, step, strength, margin: clip(margin, x, x + step * strength),  # pyright: ignore
    value=lambda x, strength, margin: strength * jax.nn.relu(margin - x),
)


def hinge(strength: Tree, margin: Tree = 1.0) -> Regularizer:
    """Returns λ Σ max(0, margin − θᵢ).

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.
        margin: Below this an entry is charged.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.hinge(0.5).prox([0.0, 2.0], 1.0)
    Array([0.5, 2. ], dtype=float32)
    """
    strength, margin = arguments.weights("strength", strength), arguments.finite("margin", margin)
    return entrywise(_HINGE, strength=strength, margin=margin)


@jax.custom_jvp
def _wright_omega(z: Array) -> Array:
    """Solves w + log w = z, by Fritsch's quartic iteration from a start that is within 2%."""
    low = -20 if z.dtype == jnp.float32 else -40  # Below this, w = eᶻ to rounding.
    safe = jnp.maximum(z, low)
    soft = jax.nn.softplus(safe)
    w = soft * (1 - jnp.log1p(soft) / (2 + soft))
    for _ in range(1 if z.dtype == jnp.float32 else 2):
        ratio = (safe - w - jnp.log(w)) / (1 + w)
        q = 2 * (1 + w) * (1 + 2 * ratio / 3)
        w *= 1 + ratio * (1 + ratio / (q - 2 * ratio))
    return jnp.where(z < low, jnp.exp(z), w)


_wright_omega.defjvps(lambda tangent, w, _: tangent * w / (1 + w))


def _entropy_prox(x: Array, step: Array, strength: Array) -> Array:
    # The optimum solves u + t(log u + 1) = x. Where t is negligible, x/t could overflow.
    negligible = step * strength <= 1e-25 * jnp.abs(x)
    t = jnp.where(step * strength > 0, step * strength, 1)
    z = jnp.where(negligible, 0, x) / t - 1 - jnp.log(t)
    return jnp.where(negligible, jax.nn.relu(x), t * _wright_omega(z))


_ENTROPY = Rule(
    "negative_entropy",
    _entropy_prox,
    value=lambda x, strength: jnp.where(x < 0, jnp.inf, strength * xlogy(x, x)),
)


def negative_entropy(strength: Tree) -> Regularizer:
    """Returns λ Σ θᵢ log θᵢ, on θ ≥ 0.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.negative_entropy(1.0).prox([2.0], 1.0).round(3)
    Array([1.], dtype=float32)
    """
    return entrywise(_ENTROPY, strength=arguments.weights("strength", strength))


def _barrier_prox(x: Array, step: Array, strength: Array) -> Array:
    # The roots of u² − xu = t multiply to −t, which gives the small one without cancellation.
    t, half = step * strength, jnp.abs(x) / 2
    larger = half + jnp.where(half > 1e18, half, jnp.sqrt(jnp.minimum(half, 1e18) ** 2 + t))
    return jnp.where(x < 0, t / larger, larger)


_BARRIER = Rule(
    "log_barrier",
    _barrier_prox,
    value=lambda x, strength: jnp.where(x < 0, jnp.inf, -xlogy(strength, x)),
    clip=lambda x, strength: jnp.where(strength > 0, jnp.maximum(x, jnp.finfo(x.dtype).tiny), x),
)


def log_barrier(strength: Tree) -> Regularizer:
    """Returns −λ Σ log θᵢ, on θ > 0.

    Args:
        strength: λ: a number, or a tree like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.log_barrier(4.0).prox([0.0, 3.0], 1.0)
    Array([2., 4.], dtype=float32)
    """
    return entrywise(_BARRIER, strength=arguments.weights("strength", strength))


def _normal_cone(x: Array, low: Array | float = 0.0, high: Array | float = jnp.inf) -> tuple[Array, Array]:
    zero = jnp.zeros_like(x)
    return jnp.where(x <= low, -jnp.inf, zero), jnp.where(x >= high, jnp.inf, zero)


_BOX = Rule("box", clip, clip=clip, slopes=_normal_cone)
_NON_NEGATIVE = Rule("non_negative", positive_part, clip=positive_part, slopes=_normal_cone)


def box(low: Tree, high: Tree) -> Regularizer:
    """Returns the set low ≤ θ ≤ high. A bound may be infinite, or None.

    Args:
        low: The lower bound: a number, or a tree of numbers or arrays like the parameters.
        high: The upper bound, likewise.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.box(0, 1).prox([-2.0, 0.5, 3.0])
    Array([0. , 0.5, 1. ], dtype=float32)
    """
    low, high = arguments.bounds(low, high)
    return entrywise(_BOX, low=low, high=high)


def non_negative() -> Regularizer:
    """Returns the set θ ≥ 0.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.non_negative().prox([-1.0, 2.0])
    Array([0., 2.], dtype=float32)
    """
    return entrywise(_NON_NEGATIVE)


def linf_ball(radius: Tree) -> Regularizer:
    """Returns the set |θᵢ| ≤ radius.

    Args:
        radius: At least 0: a number, or a tree like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.linf_ball(1.0).prox([3.0, -0.5])
    Array([ 1. , -0.5], dtype=float32)
    """
    radius = arguments.checked("radius", radius, lambda x: x >= 0, "non-negative")
    return entrywise(_BOX, low=jax.tree.map(lambda leaf: -leaf, radius), high=radius)
