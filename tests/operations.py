"""Operations problems whose optima are known, for the tests and the benchmarks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import regrew as rg


def saving(periods):
    """Each period, take 1 now or 1.5 at the end. The savings are not observed. The optimum is 1.5 a period."""

    def step(state, action, key):
        left, saved = state[0] - 1, state[1] + action
        return (left, saved), jnp.array([left], float), 1 - action + (left == 0) * 1.5 * saved, False

    return rg.Env(lambda key: ((periods, 0), jnp.array([periods], float)), step, rg.spaces.Discrete(2), periods)


def pricing(units=50, periods=250):
    """Sell a stock at prices 1 to 10, where a sale has the chance 0.9·exp(−(price − 1) / 3)."""

    def step(state, price, key):
        sold = (state[0] > 0) & jax.random.bernoulli(key, 0.9 * jnp.exp(-(price - 1) / 3))
        state = state - jnp.array([sold, 1])
        return state, state, price * sold, False

    return rg.Env(lambda key: (jnp.array([units, periods], float),) * 2, step, rg.spaces.Discrete(10, 1), periods)


def best_pricing(units=50, periods=250):
    """By backward induction."""
    values, prices = np.zeros(units + 1), np.arange(1, 11)[:, None]
    for _ in range(periods):
        values[1:] += (0.9 * np.exp(-(prices - 1) / 3) * (prices - np.diff(values))).max(0)
    return values[-1]


def lost_sales(penalty, periods=200):
    """Zipkin (2008): Poisson demand of mean 5, a lead time of 4 and a holding cost of 1.

    The state is the stock and the three orders on their way. The optimal cost of a period in the steady state is
    6.84 for a penalty of 9, and 8.89 for 19. With no penalty, limit the cost "lost".
    """
    demands = np.arange(30)
    cumulative = np.cumsum(np.exp(-5.0) * np.cumprod(np.r_[1, 5 / demands[1:]]))

    def step(state, order, key):
        left = state[0] - (jax.random.uniform(key) > cumulative).sum()
        following = jnp.array([jnp.maximum(left, 0) + state[1], state[2], state[3], order])
        return following, following, -jnp.maximum(left, -penalty * left), False, False, {"lost": jnp.maximum(-left, 0)}

    return rg.Env(lambda key: (jnp.full(4, 5.0),) * 2, step, rg.spaces.Discrete(16), periods)


def hedge(dates=100):
    """Hedge a call with S = K = 100, σ = 0.2 and a year to run. The reward is minus the squared final error.

    Holding the Black-Scholes delta leaves a root mean square of 0.69 with 100 dates.
    """

    def step(state, held, key):
        price, left, wealth = state
        moved = price * jnp.exp(0.2 * jax.random.normal(key) / dates**0.5 - 0.02 / dates)
        state = jnp.array([moved, left - 1, wealth + held[0] * (moved - price)])
        return state, state, -(left == 1).astype(float) * (state[2] - jnp.maximum(moved - 100, 0)) ** 2, False

    def reset(key):
        return (jnp.array([100, dates, 100 * (norm.cdf(0.1) - norm.cdf(-0.1))]),) * 2

    return rg.Env(reset, step, rg.spaces.Box(0, 1, (1,)), dates)


def offset(constant=1e4, periods=100):
    """One of two actions pays 1 more than the other, and both pay the constant."""

    def step(left, action, key):
        return left - 1, jnp.array([left - 1.0]), constant + action, False

    return rg.Env(lambda key: (periods, jnp.array([periods], float)), step, rg.spaces.Discrete(2), periods)


def maintenance(periods=150, levels=12):
    """A machine earns less as it wears. Each period: run it, service it (2, one level back) or renew it (9)."""

    def step(state, action, key):
        wear = jnp.array([state[0], jnp.maximum(state[0] - 1, 0), 0])[action]
        state = jnp.array([jnp.minimum(wear + jax.random.bernoulli(key, 0.4), levels - 1), state[1] - 1])
        return state, state, 3 - 0.04 * wear**2 - jnp.array([0, 2, 9])[action], False

    return rg.Env(lambda key: (jnp.array([0, periods], float),) * 2, step, rg.spaces.Discrete(3), periods)


def best_maintenance(periods=150, levels=12):
    """By backward induction."""
    values, wear = np.zeros(levels), np.arange(levels)
    for _ in range(periods):
        run = 3 - 0.04 * wear**2 + 0.6 * values + 0.4 * values[np.minimum(wear + 1, levels - 1)]
        values = np.maximum(run, np.maximum(run[np.maximum(wear - 1, 0)] - 2, run[0] - 9))
    return values[0]
