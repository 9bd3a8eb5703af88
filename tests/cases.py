"""Small problems whose answers are known in closed form or by enumeration."""

import itertools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import regrew as rg

KEY = jax.random.key(0)


class Case(NamedTuple):
    problem: Any
    params: Any
    value: float
    gradient: Any


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def standard_errors(draws, expected):
    """Returns how far the mean of the rows is from `expected`, in standard errors, at the worst entry."""
    draws = np.asarray(draws, float)
    error = draws.std(0, ddof=1) / np.sqrt(len(draws))
    return np.max(np.abs(draws.mean(0) - expected) / (error + 1e-6))


def ascents(estimator, *path, repeats=400):
    """Returns independent estimates of ∇J at the path's last point, one a row."""

    def once(key):
        def visit(state, inputs):
            gradient, state = estimator.update(None, state, inputs[0], key=inputs[1])
            return state, -jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(gradient)])

        points = jax.tree.map(lambda *leaves: jnp.stack(leaves), *path)
        return jax.lax.scan(visit, estimator.init(path[0]), (points, jax.random.split(key, len(path))))[1][-1]

    return np.asarray(jax.jit(lambda keys: jax.lax.map(once, keys))(jax.random.split(KEY, repeats)))


def gaussian(reward=None, std=1.0, **options):
    return rg.Problem(
        lambda mean, key: mean + std * jax.random.normal(key, jnp.shape(mean)),
        lambda mean, x: -jnp.sum((x - mean) ** 2) / (2 * std**2),
        reward,
        **options,
    )


def moving_target():
    """J = −(θ − 2)² − 1/4 − θ², best at 1. Without the direct term one ends at 4/3."""
    return Case(gaussian(lambda theta, x: -((x - 2) ** 2) - theta * x, std=0.5), jnp.float32(0.5), -2.75, [2.0])


def learned_spread():
    """J = −(μ − 1)² − exp(2s)."""
    problem = rg.Problem(
        lambda p, key: rg.distributions.Normal(p[0], p[1]).sample(key),
        lambda p, x: rg.distributions.Normal(p[0], p[1]).log_prob(x),
        score=lambda x: -((x - 1) ** 2),
    )
    return Case(problem, jnp.zeros(2), -2.0, [2.0, -2.0])


def bits():
    problem = rg.Problem(
        lambda logits, key: rg.distributions.Bits(logits).sample(key),
        lambda logits, x: rg.distributions.Bits(logits).log_prob(x),
        score=lambda x: x[0] - 2 * x[1] + x[2] / 2 + 3 * x[0] * x[1] - x[1] * x[2],
    )
    return Case(problem, jnp.array([0.5, -1, 0]), 0.70232107, [0.42461041, -0.12438104, 0.05776464])


def arms(temperature=0.0):
    def log_prob(logits, arm):
        return rg.distributions.Categorical(logits).log_prob(arm)

    problem = rg.Problem(
        lambda logits, key: rg.distributions.Categorical(logits).sample(key),
        log_prob,
        lambda logits, arm: jnp.array([1.0, 2, 0])[arm] - temperature * log_prob(logits, arm),
    )
    return Case(problem, jnp.array([0, -0.5, 1]), 0.51171266, [0.11290370, 0.20872394, -0.32162764])


def distance():
    """J = −‖θ − (1.2, .6, −.3)‖²/2 − 3/2."""
    target = np.array([1.2, 0.6, -0.3], np.float32)
    return Case(gaussian(score=lambda x: -jnp.sum((x - target) ** 2) / 2), jnp.zeros(3), -2.445, target)


TRANSITIONS = np.array([[[0.9, 0.1, 0], [0.2, 0.8, 0]], [[0.7, 0.3, 0], [0, 0.4, 0.6]], [[0, 0.5, 0.5], [0.3, 0, 0.7]]])
REWARDS = np.array([[0.3, 0], [0.5, 0], [0.2, 1]])


def three_states(scale=1.0):
    return rg.mdp.Tabular(TRANSITIONS, scale * REWARDS, 0.9, [1, 0, 0])


class Sigmoid(nn.Module):
    """π(1|s) = sigmoid θ_s."""

    @nn.compact
    def __call__(self, state):
        return jnp.array([0, 1]) * (state @ self.param("theta", nn.initializers.zeros, (3,)))


def sigmoid_policy(theta):
    return jnp.stack([jax.nn.sigmoid(-theta), jax.nn.sigmoid(theta)], -1)


def with_theta(theta):
    return rg.PolicyParams({"theta": jnp.asarray(theta, float)})


def four_steps_value(theta, discount=0.9, entropy=0.0):
    """The four-step return of the three states, by summing over every path."""
    policy = sigmoid_policy(theta)
    states, actions = (np.array(list(itertools.product(range(n), repeat=k))) for n, k in ((3, 3), (2, 4)))
    states = np.pad(states, ((0, 0), (1, 0)))[:, None]
    chance = policy[states, actions].prod(-1) * TRANSITIONS[states[..., :-1], actions[:, :-1], states[..., 1:]].prod(-1)
    total = (REWARDS[states, actions] - entropy * jnp.log(policy[states, actions])) @ discount ** np.arange(4)
    return (chance * total).sum()


def four_steps(scale=1.0, **options):
    problem = rg.episodes(three_states(scale), Sigmoid(), horizon=4, **options)
    return Case(problem, with_theta([0, 0.5, -0.5]), 0.66757543, [-0.11105473, -0.07646019, 0.06133096])


class Gain(nn.Module):
    @nn.compact
    def __call__(self, state):
        return -self.param("theta", nn.initializers.zeros, ()) * state


def regulator_value(gain):
    """The five-step regulator's return, from the recursion of the state's variance."""
    variance, total = 1.0, 0.0
    for _ in range(5):
        total -= variance + (gain**2 * variance + 0.25) / 2
        variance = (0.9 - 0.5 * gain) ** 2 * variance + 0.25 * 0.25
    return total


def regulator(scale=1.0):
    def reset(key):
        state = jax.random.normal(key)
        return state, state

    def step(state, action, key):
        following = 0.9 * state + 0.5 * action
        return following, following, -scale * (state**2 + action**2 / 2), False

    env = rg.Env(reset, step, rg.spaces.Box(-np.inf, np.inf, ()), 5)
    return Case(rg.episodes(env, Gain(), std=0.5, learn_std=False), with_theta(0.3), -3.30348221, [2.50210419])


def mlp(outputs, width=8):
    return nn.Sequential([nn.Dense(width), nn.tanh, nn.Dense(outputs)])


ALL = [moving_target, learned_spread, bits, arms, distance, four_steps, regulator]
