"""What regrew adds to a simulator's own cost: collecting, compiling, a long time limit, and frames."""

import functools

import flax.linen as nn
import gymnasium
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax

import regrew as rg

KEY = jax.random.key(0)


def network(outputs):
    return nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(outputs)])


def acted(module, params, observations, key):
    mean = module.apply({"params": params.weights}, observations)
    return jnp.clip(mean + jnp.exp(params.log_std) * jax.random.normal(key, mean.shape), -1, 1)


def collector(problem, params, lanes, length):
    """Returns a call that takes `length` more steps in each lane, as `segments` and `replay` do."""
    segment = jax.jit(lambda cursor, key: problem.runner.segment(params, cursor, jax.random.split(key, lanes), length))
    cursor, calls = [jax.jit(lambda: problem.runner.idle(params, lanes)[0])()], iter(range(10**9))

    def collect():
        cursor[0], steps = segment(cursor[0], jax.random.key(next(calls)))
        return steps

    return collect


def gymnasium_mujoco():
    """The peer steps a `SyncVectorEnv` with the same network, jitted."""
    length = harness.sized(smoke=2, cpu=32)
    for task in harness.sized(smoke=["Hopper-v5"], cpu=["HalfCheetah-v5", "Hopper-v5"]):
        for lanes in harness.sized(smoke=[2], cpu=[8, 64]):
            vector = gymnasium.make_vec(task, lanes, "sync")
            problem = rg.episodes(task, module := network(vector.single_action_space.shape[0]))
            params, observations = problem.init(KEY), [vector.reset(seed=0)[0]]
            act = jax.jit(lambda x, n, m=module, p=params: acted(m, p, x, jax.random.fold_in(KEY, n)))

            def bare(vector=vector, observations=observations, act=act):
                for number in np.random.randint(2**30, size=length):
                    observations[0] = vector.step(np.asarray(act(observations[0], number)))[0]

            costs = harness.side_by_side(collector(problem, params, lanes, length), bare, budget=2)
            yield harness.row(f"{task}, {lanes} lanes", "a bare loop", *costs)


def robots():
    """The peer is a jitted `scan` of the mapped environment, which never resets, after one jitted reset."""
    from brax import envs
    from mujoco_playground import registry

    made = {
        "Brax hopper": lambda: envs.get_environment("hopper", backend="spring"),
        "Playground CartpoleSwingup": lambda: registry.load("CartpoleSwingup", config_overrides={"impl": "jax"}),
    }
    length = harness.sized(smoke=2, cpu=16)
    for name, make in made.items():
        for lanes in harness.sized(smoke=[2], cpu=[64, 2048]):
            problem = rg.episodes(env := make(), module := network(env.action_size))
            params, state = problem.init(KEY), []

            def step(state, key, env=env, module=module, params=params):
                action = acted(module, params, state.obs, key)
                new = jax.vmap(env.step)(state, action)
                return new, (state.obs, action, new.reward, new.done)

            run = jax.jit(lambda state, step=step: jax.lax.scan(step, state, jax.random.split(KEY, length)))

            def bare(env=env, lanes=lanes, state=state, run=run):
                if not state:
                    state.append(jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), lanes)))
                return run(state[0])

            costs = harness.side_by_side(collector(problem, params, lanes, length), bare, budget=3)
            yield harness.row(f"{name}, {lanes} lanes", "the bare simulator", *costs)


def gradient_of(problem, size):
    method, params = rg.score_function(problem, size), problem.init(KEY)
    return functools.partial(
        jax.jit(lambda state, key: method.update(None, state, params, key=key)[0]), method.init(params), KEY
    )


def time_limit():
    def step(time, action, key):
        return time + 1, jnp.full(8, time + 1.0), 1.0 * action, time == 49

    def trained(limit):
        problem = rg.episodes(rg.Env(lambda key: (0, jnp.zeros(8)), step, rg.spaces.Discrete(2), limit))
        method, params = optax.chain(rg.score_function(problem, 64), optax.adam(1e-3)), problem.init(KEY)
        return functools.partial(jax.jit(lambda key: rg.train(method, params, key, 20).params), KEY)

    costs = harness.side_by_side(trained(harness.sized(smoke=3000, cpu=100_000)), trained(1000))
    yield harness.row("episodes of 50 steps under a limit of 100,000", "a limit of 1,000", *costs)


def frames():
    """The peer differentiates the same network on as many frames, under plain `jit`."""
    size, length = harness.sized(smoke=(2, 2), cpu=(8, 32))
    layers = [nn.Conv(32, (8, 8), 4, "VALID"), nn.Conv(64, (4, 4), 2, "VALID"), nn.Conv(64, (3, 3), 1, "VALID")]
    parts = [part for layer in layers for part in (layer, nn.relu)]
    module = nn.Sequential([lambda x: x / 255, *parts, jnp.ravel, nn.Dense(512), nn.relu, nn.Dense(4)])
    pictures = jax.random.bits(KEY, (size * length, 84, 84, 4), jnp.uint8)

    def reset(key):
        return (index := jax.random.randint(key, (), 0, size) * length), pictures[index]

    def step(index, action, key):
        return index + 1, pictures[index + 1], 1.0 * action, False

    problem = rg.episodes(rg.Env(reset, step, rg.spaces.Discrete(4), length), module)
    params = problem.init(KEY)

    def loss(weights, pictures):
        return jax.nn.log_softmax(jax.vmap(lambda x: module.apply({"params": weights}, x))(pictures))[:, 0].sum()

    peer, act = jax.jit(jax.grad(loss)), jax.jit(loss)

    def by_hand():
        acting = [act(params.weights, part) for part in parts_of_time]
        return acting, peer(params.weights, pictures)

    parts_of_time = list(pictures.reshape(length, size, 84, 84, 4))
    ours, theirs, alone = harness.side_by_side(
        gradient_of(problem, size), by_hand, lambda: peer(params.weights, pictures), budget=3
    )
    yield harness.row("a gradient on 84 × 84 × 4 frames", "acting, then the gradient, under jit", ours, theirs)
    yield harness.row("the same, acting included", "the gradient alone", ours, alone)


if __name__ == "__main__":
    harness.run(gymnasium_mujoco, robots, time_limit, frames)
