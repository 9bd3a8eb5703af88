"""The peer for `auto`: Rejax's PPO, with the settings that Rejax publishes."""

import gymnax
import jax
import rejax
from gymnax.environments import spaces
from rejax.evaluate import evaluate

CLASSIC = {
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 0.00075,
    "max_grad_norm": 0.5,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_eps": 0.2,
    "ent_coef": 0.01,
    "vf_coef": 0.5,
}
NORMALIZED = CLASSIC | {"normalize_observations": True}  # Acrobot's, and for the tasks that Rejax has none for
PUBLISHED = {
    "CartPole-v1": CLASSIC,
    "Pendulum-v1": NORMALIZED
    | {"agent_kwargs": {"activation": "swish"}, "num_envs": 100, "num_epochs": 10, "num_minibatches": 10}
    | {"learning_rate": 0.001, "max_grad_norm": 10, "gamma": 0.995, "ent_coef": 0.0},
    "MinAtar": CLASSIC
    | {"num_envs": 32, "num_steps": 32, "num_epochs": 4, "num_minibatches": 4}
    | {"learning_rate": 0.000257, "max_grad_norm": 1, "gamma": 0.995},
}
RATES = (1, 3, 10)


class FiveValues:
    """Gives gymnax's `step` the five values that Rejax expects, and floating observations."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "env"), name)

    def observation_space(self, params):
        return spaces.Box(-1, 1, jax.eval_shape(self.reset, jax.random.key(0), params)[0].shape)

    def reset(self, key, params):
        observation, state = self.env.reset(key, params)
        return observation.astype(float), state

    def step(self, key, state, action, params):
        observation, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        return observation.astype(float), state, reward.astype(float).squeeze(), terminated | truncated, info


def agent(task):
    env, params = gymnax.make(task)
    settings = PUBLISHED.get(task) or PUBLISHED.get(task.split("-")[-1], NORMALIZED)
    return rejax.PPO.create(env=FiveValues(env), env_params=params, **settings)


def trained(agent, state, iterations):
    return jax.lax.fori_loop(0, iterations, lambda _, state: agent.train_iteration(state), state)


def at_rate(agent, factor):
    return agent.replace(learning_rate=agent.learning_rate * factor)


def curve(agent, key, iterations, evaluations):
    """Returns the mean return of 32 episodes of the sampling policy, after every `iterations` iterations."""

    def stretch(state, key):
        state = trained(agent, state, iterations)
        limit = agent.env_params.max_steps_in_episode
        return state, evaluate(agent.make_act(state), key, agent.env, agent.env_params, 32, limit)[1].mean()

    return jax.lax.scan(stretch, agent.init_state(key), jax.random.split(key, evaluations))[1]
