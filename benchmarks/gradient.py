"""One policy gradient against the textbook `vmap(scan(horizon))`, and how its cost grows."""

import functools

import flax.linen as nn
import gymnax
import harness
import jax
import jax.numpy as jnp

import regrew as rg

KEY = jax.random.key(0)


def network(task, width):
    return nn.Sequential(
        [nn.Dense(width), nn.tanh, nn.Dense(width), nn.tanh, nn.Dense(gymnax.make(task)[0].num_actions)]
    )


def textbook(task, module, episodes):
    """Rolls every episode out to the time limit, then differentiates the masked reward-to-go loss."""
    env, settings = gymnax.make(task)

    def episode(weights, key):
        def step(carry, key):
            observation, state, alive = carry
            action_key, step_key = jax.random.split(key)
            action = jax.random.categorical(action_key, module.apply(weights, observation))
            following, state, reward, terminated, truncated, _ = env.step(step_key, state, action, settings)
            return (following, state, alive & ~(terminated | truncated)), (observation, action, reward * alive, alive)

        keys = jax.random.split(key, settings.max_steps_in_episode + 1)
        return jax.lax.scan(step, (*env.reset(keys[0], settings), True), keys[1:])[1]

    def gradient(params, key):
        weights = {"params": params.weights}
        observations, actions, rewards, alive = jax.vmap(episode, (None, 0))(weights, jax.random.split(key, episodes))
        to_go = jax.lax.cumsum(rewards, 1, reverse=True)

        def loss(weights):
            log_probs = jax.nn.log_softmax(module.apply(weights, observations))
            chosen = jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0]
            return -(chosen * (to_go - to_go.mean(0)) * alive).sum(1).mean()

        return jax.grad(loss)(weights)

    return gradient


def compared(task, episodes, width):
    module = network(task, width)
    problem = rg.episodes(task, module)
    params, estimator = problem.init(KEY), rg.score_function(problem, episodes)
    state = estimator.init(params)
    functions = (
        lambda params, key: estimator.update(None, state, params, key=key)[0],
        textbook(task, module, episodes),
        lambda params, key: rg.evaluate(problem, params, key, episodes).mean,
    )
    functions = list(map(jax.jit, functions))
    ours, theirs, rollout = harness.side_by_side(*(functools.partial(f, params, KEY) for f in functions))
    work, steps = f"{task}, {episodes} episodes, width {width}", rg.draw(problem, params, KEY, episodes).x.length.sum()
    details = {"steps per second": float(steps / ours.warm), "over the rollout": ours.warm / rollout.warm}
    yield harness.row(work, "textbook", ours, theirs, **details)
    yield harness.row(work, "textbook", *(harness.working_memory(f, params, KEY) / 1e6 for f in functions[:2]), "MB")


def gradient():
    sizes = harness.sized(
        smoke=[(4, 8)], cpu=[(256, 64), (16, 64), (1024, 32), (64, 256)], accelerator=[(256, 64), (16384, 64)]
    )
    for episodes, width in sizes:
        for task in ("CartPole-v1", "Acrobot-v1"):
            yield from compared(task, episodes, width)


def scaling():
    """Time and memory for each trajectory, beside those of the size before."""
    problem = rg.episodes("CartPole-v1", network("CartPole-v1", 64))
    params, before = problem.init(KEY), None
    for episodes in harness.sized(
        smoke=[16, 32], cpu=[16, 1000, 10_000, 100_000], accelerator=[16, 1000, 10**4, 10**5, 10**6]
    ):
        estimator = rg.score_function(problem, episodes)
        update = jax.jit(lambda state, estimator=estimator: estimator.update(None, state, params, key=KEY))
        state = estimator.init(params)
        (cost,) = harness.side_by_side(functools.partial(update, state))
        steps, memory = update(state)[1].report.counts["env_steps"].exact(), harness.working_memory(update, state)
        details = {"steps per second": steps / cost.warm, "MB": memory / 1e6, "compile": cost.compile}
        each = cost.warm / episodes
        yield harness.row(f"{episodes} trajectories", "the size before", each, before or each, "s each", **details)
        before = each


if __name__ == "__main__":
    harness.run(gradient, scaling)
