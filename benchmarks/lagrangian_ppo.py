"""The peer under a limit: PPO with a Lagrange multiplier, with the settings that OmniSafe publishes for its PPOLag."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

LANES, LENGTH, MINIBATCH, EPOCHS = 10, 2000, 64, 40
RATE, DISCOUNT, LAMBDA, CLIP, DIVERGENCE, DECAY = 3e-4, 0.99, 0.95, 0.2, 0.02, 1e-3


class Networks(nn.Module):
    """A Gaussian policy, and critics of the reward and of the cost."""

    actions: int

    @nn.compact
    def __call__(self, observation):
        def layers(outputs, name):
            dense = [nn.Dense(width, name=f"{name}{place}") for place, width in enumerate((64, 64, outputs))]
            return dense[2](nn.tanh(dense[1](nn.tanh(dense[0](observation)))))

        values = jnp.concatenate([layers(1, "critic_reward"), layers(1, "critic_cost")], -1)
        return layers(self.actions, "mean"), self.param("log_std", nn.initializers.zeros, self.actions), values


def log_prob(action, mean, log_std):
    return jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(log_std)).sum(-1)


def collected(envs, act, standard, observation, totals, cost):
    """Returns a batch, (time, lanes, ...), the totals of the episodes that ended in it, and the last observation."""
    rows, ended = [], []
    for _ in range(LENGTH):
        observation = standard(observation, update=True)
        action = act(observation)
        after, reward, terminated, truncated, info = envs.step(np.clip(action, -1, 1))
        done, earned = terminated | truncated, np.stack([reward, cost(info)], 1)
        rows.append((observation, action, earned, standard(after), terminated, done))
        totals += earned
        ended += totals[done].tolist()
        totals[done] = 0
        observation = envs.reset(options={"reset_mask": done})[0] if done.any() else after
    return [np.stack(column) for column in zip(*rows, strict=True)], ended, observation


def trained(name, cost, limit, rate, steps, seed, episodes):
    """Returns the last policy's return and cost, and the mean over its batches of the cost's excess.

    `cost(info)` is a step's cost in each lane, and `rate` is that of the multiplier's Adam.
    """
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(name)] * LANES, autoreset_mode="Disabled")
    random, batches = np.random.default_rng(seed), max(steps // (LANES * LENGTH), 1)
    observation, totals = envs.reset(seed=seed * LANES)[0], np.zeros((LANES, 2))
    seen = gymnasium.wrappers.utils.RunningMeanStd(shape=observation.shape[1:])
    network, adam = Networks(envs.single_action_space.shape[0]), optax.scale_by_adam()
    weights = network.init(jax.random.key(seed), observation)
    state, multiplier, dual = adam.init(weights), 1e-3, adam.init(0.0)
    policy = jax.jit(lambda weights, observation: network.apply(weights, observation)[:2])

    def standard(observation, update=False):
        if update:
            seen.update(observation)
        return np.clip((observation - seen.mean) / np.sqrt(seen.var + 1e-8), -5, 5).astype(np.float32)

    def act(observation):
        mean, log_std = map(np.asarray, policy(weights, observation))
        return mean + np.exp(log_std) * random.standard_normal(mean.shape)

    @jax.jit
    def learned(weights, state, batch, multiplier, left, key):
        observation, action, earned, after, terminated, done = batch
        mean, log_std, values = network.apply(weights, observation)
        errors = earned + DISCOUNT * ~terminated[..., None] * network.apply(weights, after)[2] - values

        def back(later, row):
            return (row[0] + DISCOUNT * LAMBDA * ~row[1][:, None] * later,) * 2

        advantages = jax.lax.scan(back, jnp.zeros((LANES, 2)), (errors, done), reverse=True)[1]
        centred = advantages - advantages.mean((0, 1))
        advantage = (centred[..., 0] / centred[..., 0].std() - multiplier * centred[..., 1]) / (1 + multiplier)
        columns = observation, action, log_prob(action, mean, log_std), advantage, advantages + values
        columns = [jax.lax.collapse(column, 0, 2) for column in columns]

        def loss(weights, observation, action, old, advantage, target):
            mean, log_std, values = network.apply(weights, observation)
            ratio = jnp.exp(log_prob(action, mean, log_std) - old)
            gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
            critics = [layer for name, layer in weights["params"].items() if name.startswith("critic")]
            return ((values - target) ** 2).mean(0).sum() + DECAY * optax.tree.norm(critics, squared=True) - gain.mean()

        def update(learner, rows):
            moves, state = adam.update(jax.grad(loss)(learner[0], *(column[rows] for column in columns)), learner[1])
            rates = {name: RATE * (1 if name.startswith("critic") else left) for name in moves["params"]}
            moves = {name: optax.tree.scale(-rates[name], move) for name, move in moves["params"].items()}
            return (optax.apply_updates(learner[0], {"params": moves}), state), None

        def epoch(loop):
            order = jax.random.permutation(jax.random.fold_in(key, loop[1]), LANES * LENGTH)
            order = order[: len(order) // MINIBATCH * MINIBATCH].reshape(-1, MINIBATCH)
            return jax.lax.scan(update, loop[0], order)[0], loop[1] + 1

        def near(loop):
            new, new_log_std, _ = network.apply(loop[0][0], observation)
            ratios = (jnp.exp(2 * log_std) + (mean - new) ** 2) / jnp.exp(2 * new_log_std)
            return (loop[1] < EPOCHS) & ((new_log_std - log_std + (ratios - 1) / 2).sum(-1).mean() <= DIVERGENCE)

        return jax.lax.while_loop(near, epoch, ((weights, state), 0))[0]

    excess, curve = [], []
    for count in range(batches):
        batch, ended, observation = collected(envs, act, standard, observation, totals, cost)
        mean_return, mean_cost = np.mean(ended, 0)
        excess.append(max(mean_cost - limit, 0))
        curve.append((mean_return, mean_cost))
        move, dual = adam.update(mean_cost - limit, dual)
        multiplier = max(multiplier + rate * float(move), 0.0)
        key = jax.random.key(random.integers(2**31))
        weights, state = learned(weights, state, batch, multiplier, 1 - count / batches, key)

    observation, totals, ended = envs.reset()[0], np.zeros((LANES, 2)), []
    while len(ended) < episodes:
        _, more, observation = collected(envs, act, standard, observation, totals, cost)
        ended += more
    (mean, cost), (stderr, cost_stderr) = np.mean(ended, 0), np.std(ended, 0, ddof=1) / len(ended) ** 0.5
    found = {"mean": mean, "stderr": stderr, "cost": cost, "cost_stderr": cost_stderr}
    return found | {"excess in training": np.mean(excess), "history": np.array(curve).tolist()}
