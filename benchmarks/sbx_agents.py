"""The peers on MuJoCo: SBX's SAC and PPO with their defaults, the latter with the normalization that RL Zoo gives it.

    python benchmarks/sbx_agents.py SAC Hopper-v5 180 0 16

trains for that many CPU seconds with that seed, and prints the curve and the sampling policy's score on 16 episodes.
"""

import json
import sys
import time

import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize


def trained(algorithm, task, seconds, seed, episodes):
    began, env = time.process_time(), make_vec_env(task, 1, seed)
    model = getattr(sbx, algorithm)("MlpPolicy", VecNormalize(env) if algorithm == "PPO" else env, seed=seed)
    curve = {"steps": [], "seconds": [], "return": []}

    def in_time(variables, _globals):
        if "episode" in variables["infos"][0]:
            row = model.num_timesteps, time.process_time() - began, float(variables["infos"][0]["episode"]["r"])
            for column, value in zip(curve.values(), row, strict=True):
                column.append(value)
        return time.process_time() - began < seconds

    model.learn(10**9, in_time)
    model.env.training = False
    return curve | {"score": float(evaluate_policy(model, model.env, episodes, deterministic=False)[0])}


if __name__ == "__main__":
    print(json.dumps(trained(*sys.argv[1:3], *map(int, sys.argv[3:]))))
