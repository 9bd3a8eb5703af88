"""Train a sparse CartPole policy."""

import flax.linen as nn
import jax
import numpy as np
import optax

import regrew as rg

network = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)])
problem = rg.episodes("CartPole-v1", network)
method = optax.chain(
    rg.score_function(problem, batch_size=16),
    rg.proximal(rg.prox.l1(0.3), 1e-2, optax.adam),
)
run = rg.train(method, problem.init(jax.random.key(0)), jax.random.key(1), steps=200, progress=True)

result = rg.evaluate(problem, run.params, jax.random.key(2), samples=100)
zeros = np.mean(np.concatenate([leaf.ravel() == 0 for leaf in jax.tree.leaves(run.params)]))
print(f"return {result.mean:.1f} ± {result.stderr:.1f}, with {zeros:.0%} of the weights exactly zero")
