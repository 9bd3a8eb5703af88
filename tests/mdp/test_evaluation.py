import jax
import numpy as np
import pytest
from mdp import models

from regrew import mdp


@jax.jit
def evaluate(model, policy):
    value, gradient = jax.value_and_grad(mdp.value, 1)(model, policy)
    return value, gradient, mdp.occupancy(model, policy)


@pytest.mark.parametrize("discount", [0.9, 0.9999])
@pytest.mark.parametrize("size", ["factorized", "iterated"])
def test_value_gradient_and_occupancy_match_linear_algebra(size, discount):
    model = mdp.grid_world(17, 17, discount) if size == "iterated" else mdp.river_swim(6, discount)
    transitions, rewards = models.tables(model)
    policy = np.random.default_rng(0).dirichlet(np.full(model.n_actions, 5), model.n_states)
    values = models.values_of(transitions, rewards, policy, discount)
    occupancy = models.occupancy_of(transitions, model.initial, policy, discount)
    theorem = occupancy.sum(1, keepdims=True) * (rewards + discount * transitions @ values) / (1 - discount)

    value, gradient, found = evaluate(model, policy)
    assert value == pytest.approx(values[0], rel=1e-5)
    # Mass is carried over up to 1 / (1 − γ) steps, by probabilities rounded to float32.
    rounding = 2e-6 + 1e-7 / (1 - discount)
    assert np.abs(found - occupancy).sum() <= rounding
    np.testing.assert_allclose(gradient, theorem, atol=2 * rounding * np.abs(theorem).max())


def test_second_derivatives_match_finite_differences():
    direction = np.random.default_rng(0).normal(size=(3, 2))
    direction -= direction.mean(1, keepdims=True)
    along = [
        models.values_of(models.M_TRANSITIONS, models.M_REWARDS, 0.5 + t * direction, 0.9)[0] for t in (-1e-3, 0, 1e-3)
    ]
    model = models.three_states()
    second = jax.jit(jax.grad(jax.grad(lambda t: mdp.value(model, 0.5 + t * direction))))(0.0)
    assert second == pytest.approx(np.diff(along, 2)[0] / 1e-6, rel=1e-3)


@pytest.mark.parametrize(("policy", "message"), [(np.zeros((3, 2)), "sum to 1"), ([0, 1, 1], "probabilities")])
def test_logits_and_action_numbers_are_no_policy(policy, message):
    with pytest.raises(ValueError, match=f"policy must.*{message}"):
        mdp.value(models.three_states(), policy)
