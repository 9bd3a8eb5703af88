"""Draws the README's picture: one sweep of its example over four strengths and five seeds."""

import pathlib

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import optax

import regrew as rg

problem = rg.episodes("CartPole-v1", nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)]))


def method(strength):
    return optax.chain(rg.score_function(problem, 16), rg.proximal(rg.prox.l1(strength), 1e-2, optax.adam))


def zeros(params, key):
    leaves = jax.tree.leaves(params.weights)
    return {"share_of_exact_zeros": sum((leaf == 0).sum() for leaf in leaves) / sum(leaf.size for leaf in leaves)}


grid = {"strength": [0.03, 0.1, 0.3, 1]}
sweep = rg.sweep(method, problem.init, jax.random.key(0), 200, seeds=5, grid=grid, monitor=zeros)
figure, axes = plt.subplots(1, 2, figsize=(9, 2.6), layout="constrained")
rg.plot.curves(sweep, ax=axes[0])
rg.plot.curves(sweep, "share_of_exact_zeros", ax=axes[1]).get_legend().remove()
figure.savefig(pathlib.Path(__file__).with_suffix(".png"), dpi=100)
