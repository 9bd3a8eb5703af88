"""The peer on MinAtar: PQN (Gallici et al., 2024), with the network and the settings that its authors publish.

Its schedules span the run. Its convolution is the product that regrew uses, which on a CPU is the faster in a loop.
"""

import time

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from ppo import FiveValues

from regrew.episodes.convolution import convolve

LANES, LENGTH, MINIBATCHES, EPOCHS = 128, 32, 32, 2
RATE, DISCOUNT, LAMBDA, LEAST_EPSILON = 5e-4, 0.99, 0.65, 0.05


class Values(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, frames):
        init = nn.initializers.he_normal()
        hidden = nn.Conv(16, (3, 3), padding="VALID", kernel_init=init, conv_general_dilated=convolve)(frames)
        hidden = nn.Dense(128, kernel_init=init)(nn.relu(nn.LayerNorm()(hidden)).reshape(len(frames), -1))
        return nn.Dense(self.actions)(nn.relu(nn.LayerNorm()(hidden)))


def trained(name, steps, seed, episodes):
    """Returns the curve of the return in training, and the greedy policy's score."""
    began, (env, settings), iterations = time.process_time(), gymnax.make(name), steps // (LANES * LENGTH)
    env, network = FiveValues(env), Values(env.action_space(settings).n)
    rate = optax.linear_schedule(RATE, 0, iterations * MINIBATCHES * EPOCHS)
    optimizer = optax.chain(optax.clip_by_global_norm(10), optax.radam(rate))
    epsilon = optax.linear_schedule(1, LEAST_EPSILON, iterations // 10 + 1)

    def reset(key, lanes):
        return *jax.vmap(env.reset, (0, None))(jax.random.split(key, lanes), settings), jnp.zeros(lanes)

    def played(weights, lanes, key, length, epsilon):
        def step(lanes, key):
            (frames, state, total), (coin, die, key) = lanes, jax.random.split(key, 3)
            values, shape = network.apply(weights, frames), total.shape
            explores = jax.random.bernoulli(coin, epsilon, shape)
            action = jnp.where(explores, jax.random.randint(die, shape, 0, network.actions), values.argmax(1))
            keys = jax.random.split(key, len(total))
            following, state, reward, done, _ = jax.vmap(env.step, (0, 0, 0, None))(keys, state, action, settings)
            row = frames, action, reward, done, values.max(1), total + reward
            return (following, state, (total + reward) * ~done), row

        return jax.lax.scan(step, lanes, jax.random.split(key, length))

    @jax.jit
    def iteration(weights, state, lanes, key, count):
        key, order_key = jax.random.split(jax.random.fold_in(key, count))
        lanes, (frames, action, reward, done, best, total) = played(weights, lanes, key, LENGTH, epsilon(count))
        ahead = jnp.concatenate([best[1:], network.apply(weights, lanes[0]).max(1)[None]])

        def back(later, row):
            reward, done, value = row
            return (reward + DISCOUNT * ~done * (value + LAMBDA * (later - value)),) * 2

        targets = jax.lax.scan(back, ahead[-1], (reward, done, ahead), reverse=True)[1]
        frames, action, targets = (jax.lax.collapse(leaf, 0, 2) for leaf in (frames, action, targets))

        def update(learner, rows):
            def loss(weights):
                taken = network.apply(weights, frames[rows])[jnp.arange(len(rows)), action[rows]]
                return optax.l2_loss(taken, targets[rows]).mean()

            moves, state = optimizer.update(jax.grad(loss)(learner[0]), learner[1])
            return (optax.apply_updates(learner[0], moves), state), None

        order = jax.vmap(lambda key: jax.random.permutation(key, len(targets)))(jax.random.split(order_key, EPOCHS))
        learner = jax.lax.scan(update, (weights, state), order.reshape(EPOCHS * MINIBATCHES, -1))[0]
        return *learner, lanes, total.mean(where=done)

    @jax.jit
    def scored(weights, key):
        *_, done, _, total = played(weights, reset(key, episodes), key, settings.max_steps_in_episode + 1, 0.0)[1]
        return total[done.argmax(0), jnp.arange(episodes)].mean()

    first, key, last = jax.random.split(jax.random.key(seed), 3)
    lanes = reset(first, LANES)
    weights = network.init(first, lanes[0])
    state, curve = optimizer.init(weights), {"steps": [], "seconds": [], "return": []}
    for count in range(iterations):
        weights, state, lanes, mean = iteration(weights, state, lanes, key, count)
        curve["return"].append(float(mean))
        curve["steps"].append((count + 1) * LANES * LENGTH)
        curve["seconds"].append(time.process_time() - began)
    return curve | {"score": float(scored(weights, last))}
