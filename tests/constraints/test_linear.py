import jax
import numpy as np
import pytest

from regrew.constraints.linear import solve_symmetric


@pytest.mark.parametrize("size", [20, 300])
def test_singular_indefinite_systems_are_solved(size):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
    spectrum = rng.uniform(0.1, 1, size) * rng.choice([-1, 0, 1], size)
    matrix = (basis * spectrum @ basis.T).astype(np.float32)
    target = matrix @ rng.normal(size=size).astype(np.float32)
    solution = jax.jit(lambda target: solve_symmetric(lambda v: (matrix * v).sum(1), target))(target)
    np.testing.assert_allclose(matrix @ solution, target, atol=2e-5)
