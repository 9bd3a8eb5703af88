import jax
import jax.numpy as jnp
import numpy as np
import pytest

from regrew import prox
from regrew.constraints import minimize


@pytest.mark.slow
def test_derivatives_match_finite_differences(float64):
    """θ enters f, an active and a slack inequality, an equality, a strength and an active bound."""

    def solve(theta):
        found = minimize(
            lambda x: jnp.sum((x - theta[0] * jnp.array([3, 2, -1, 0.1, 1])) ** 2) + x[0] * x[1],
            jnp.zeros(5),
            inequality=lambda x: [x[0] ** 2 + x[1] ** 2 - theta[1], x[2] - theta[1]],
            equality=lambda x: x[1] + theta[2] * x[4] ** 3 - 1,
            regularizer=prox.l1(theta[3]) + prox.box(theta[4], 10),
        )
        outputs = jnp.r_[found.x, found.value, found.inequality_multipliers, found.equality_multipliers]
        return outputs, outputs

    theta, differentiate = jnp.array([1.0, 2.0, 0.7, 0.5, -0.3]), jax.jit(jax.jacrev(solve, has_aux=True))
    jacobian, outputs = differentiate(theta)
    assert (outputs[2], outputs[3], outputs[7]) == (-0.3, 0, 0) and outputs[6] > 0
    steps = 1e-4 * np.eye(5)
    differences = [(differentiate(theta + step)[1] - differentiate(theta - step)[1]) / 2e-4 for step in steps]
    np.testing.assert_allclose(jacobian, np.transpose(differences), atol=1e-4)


@pytest.mark.slow
def test_second_derivatives_in_float32_with_a_repeated_constraint():
    def value(radius):  # −√(2·radius)
        return minimize(jnp.sum, jnp.ones(2), inequality=lambda x: jnp.full(2, x @ x - radius)).value

    slope, curvature = jax.jit(lambda r: jax.jvp(jax.grad(value), (r,), (1.0,)))(2.0)
    assert (slope, curvature) == pytest.approx((-1 / 2, 1 / 8), rel=1e-3)


@pytest.mark.slow
def test_derivatives_of_a_large_program():
    rng = np.random.default_rng(0)
    target, direction = rng.normal(size=(2, 2000)).astype(np.float32)

    def solved(target):
        f, g = lambda x: jnp.sum((x - target) ** 2), lambda x: x @ x - 100
        return direction @ minimize(f, target, inequality=g, regularizer=prox.box(0, None)).x

    def exact(target):
        return direction @ (10 * jax.nn.relu(target) / jnp.linalg.norm(jax.nn.relu(target)))

    np.testing.assert_allclose(*(jax.jit(jax.grad(f))(target) for f in (solved, exact)), atol=3e-4)
