"""regrew's side of language_models.py."""

import pathlib
import tempfile
import time

import jax
import language_models_tasks as tasks
import numpy as np
import optax

import regrew as rg

KEY = jax.random.key(0)


def step(prompt, length, steps, method):
    model = rg.lm.load(tasks.MODEL)
    model = rg.lm.Model(model.network, model.tokenizer, end=[])  # so that every answer has its full length
    problem, ends = rg.lm.problem(model, tasks.filler(prompt), tasks.noise, length=length, kl=tasks.KL), []
    assert problem.prompts.tokens.shape[1] == prompt
    if method == "auto":
        method = rg.auto(problem, batch_size=tasks.PROMPTS)
    else:
        method = optax.chain(rg.score_function(problem, tasks.PROMPTS), optax.adam(1e-3))
    began = time.perf_counter()
    rg.train(method, problem.init(KEY), KEY, steps, callback=lambda *_: ends.append(time.perf_counter()))
    return {"seconds": (ends[-1] - ends[0]) / (steps - 1), "first step": ends[0] - began}


def prepared(task, held_out, **options):
    """Returns the problem, a function that gives the held-out score and KL, and the score to reach."""
    rows, others, checker, target = tasks.task(task, held_out)
    problem = rg.lm.problem(rg.lm.load(tasks.MODEL), rows, checker, length=tasks.LENGTH, kl=tasks.KL, **options)
    judged = problem.replace(samples_per_input=tasks.HELD_OUT_ANSWERS)

    def evaluate(params, key):
        found = judged.evaluate(params, others, key)
        return {"score": float(found["score"]), "kl": float(found["kl"])}

    return problem, evaluate, target


def reach(task, steps, seconds, held_out, seed):
    race, passed = tasks.Race(tasks.task(task)[-1], steps, seconds), []
    problem, evaluate, _ = prepared(task, held_out)
    start, key, trials = jax.random.split(jax.random.key(seed), 3)

    def note(params, _key):  # the loop takes several steps between callbacks, so each one's end is noted here
        jax.debug.callback(lambda params: passed.append((race.now(), jax.tree.map(np.array, params))), params)
        return {}

    def judge(step, metrics):
        jax.effects_barrier()
        now, params = passed.pop(0)
        if race.is_over(step, now, metrics["score"], lambda: evaluate(params, jax.random.fold_in(trials, step))):
            raise KeyboardInterrupt  # on which train returns

    rg.train(rg.auto(problem, batch_size=tasks.PROMPTS), problem.init(start), key, steps, monitor=note, callback=judge)
    return race.result


def gradient_sizes(problem, key):
    estimator, start = rg.score_function(problem, 4 * tasks.PROMPTS), problem.init(key)
    gradient, _ = estimator.update(None, estimator.init(start), start, key=key)
    return np.concatenate([np.abs(np.ravel(leaf)[::97]) for leaf in gradient.values()])


def sparse(task, steps, held_out, share, seed):
    """The strength is the size that `share` of the entries of a first gradient exceed; with no share it is 0."""
    problem, evaluate, _ = prepared(task, held_out, lora=None)
    key, trial, probe = jax.random.split(jax.random.key(seed), 3)
    before = evaluate(problem.init(key), trial)["score"]
    strength = float(np.quantile(gradient_sizes(problem, probe), 1 - share)) if share else 0
    method = rg.auto(problem, rg.prox.l1(strength) if strength else None, batch_size=tasks.PROMPTS)
    params = rg.train(method, problem.init(key), key, steps).params
    changed = sum(map(np.count_nonzero, params.values())) / sum(leaf.size for leaf in params.values())
    with tempfile.TemporaryDirectory() as folder:
        problem.export(params, folder, merge=False)
        size = sum(path.stat().st_size for path in pathlib.Path(folder).iterdir())
    return evaluate(params, trial) | {"strength": strength, "before": before, "changed": changed, "MB": size / 1e6}


if __name__ == "__main__":
    tasks.serve(lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"), step, reach, sparse)
