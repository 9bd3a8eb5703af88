"""A call of each public function that computes, as a function of one vector whose length sets the size.

`prox.py` has the other proximal maps, which share `prox.l1`'s path from Python, and `formulas.py` has `fex.search`.
"""

import functools
import pathlib
import sys
import tempfile

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

import regrew as rg
from regrew import constraints, distributions, fex, performative, prox, qreps

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
import tiny_models

KEY, L1, STEPS = jax.random.key(0), prox.l1(0.1), 20
GAUSSIAN = rg.Problem(
    lambda mean, key: distributions.Normal(mean).sample(key),
    lambda mean, x: distributions.Normal(mean).log_prob(x),
    lambda mean, x: -distance(x),
    cost=lambda mean, x: x.mean(),
)


def distance(x):
    return ((x - 1) ** 2).mean()


def trained(*links, start=lambda x: x):
    method = optax.chain(*links)
    return lambda x: rg.train(method, start(x), KEY, STEPS, progress=False).params


def problems(size):
    rows, step = np.random.default_rng(0).normal(size=(200, size)), rg.proximal(L1, 1e-4)
    expectation, method = rg.expectation(GAUSSIAN, 64), optax.chain(rg.page(GAUSSIAN, 64), step)
    state, near = method.init(jnp.zeros(size)), lambda mean, row: -((mean - row) ** 2).mean()
    kinds = {
        "conditional": rg.conditional(
            rows, lambda *a: GAUSSIAN.sample(*a[:2]), lambda *a: GAUSSIAN.log_prob(*a[:2]), score=near
        ),
        "finite_sum": rg.finite_sum(near, rows),
        "logged": rg.logged(near, rows, -np.ones(200), rows[:, 0]),
        "host": rg.Problem(GAUSSIAN.sample, GAUSSIAN.log_prob, score=rg.host(lambda batch: batch.mean(1))),
        "shard": rg.shard(GAUSSIAN, jax.make_mesh((jax.device_count(),), ("batch",))),
    }
    return {name: trained(rg.score_function(problem, 64), step) for name, problem in kinds.items()} | {
        "draw": lambda x: rg.draw(GAUSSIAN, x, KEY, 64).reward,
        "evaluate": lambda x: rg.evaluate(GAUSSIAN, x, KEY, 64).mean,
        "grad of expectation": lambda x: jax.grad(expectation)(x, KEY),
        "step, solution": lambda x: rg.solution(*rg.step(method, x, state, KEY)[:2]),
        "stationarity": lambda x: rg.stationarity(GAUSSIAN, L1, x, KEY, 256, 0.1).mean,
    }


def methods(_):
    step, plain = rg.proximal(L1, 1e-4, optax.adam), rg.score_function(GAUSSIAN, 64)
    names = "score_function", "page", "svrpg", "srvr_pg", "storm", "hessian_aided", "pathwise", "zeroth_order"
    return {name: trained(getattr(rg, name)(GAUSSIAN, 64), step) for name in names} | {
        "fista": trained(plain, rg.fista(L1, 1e-4)),
        "dual_averaging": trained(plain, rg.dual_averaging(L1, 1e-4)),
        "auto, reuse, paced": trained(rg.auto(GAUSSIAN, L1, batch_size=64)),
        "constraints.lagrangian": trained(constraints.lagrangian(GAUSSIAN, 0.0, 64), step),
        "constraints.cvar": trained(rg.auto(GAUSSIAN, limit=constraints.cvar(1.0, 0.1), batch_size=64)),
        "constraints.chance": trained(rg.auto(GAUSSIAN, limit=constraints.chance(1.0, 0.1), batch_size=64)),
    }


def episodes(size):
    """The size is the number of lanes, over 4."""
    problem, lanes = rg.episodes("CartPole-v1", nn.Dense(2), horizon=50), size // 4
    params = problem.init(KEY)

    def start(x):
        return params._replace(weights=params.weights | {"bias": x[:2] / 10})

    kinds = {"episodes": problem, "with_critic": rg.with_critic(problem), "segments": rg.segments(problem, 16)}
    kinds["replay"] = rg.replay(problem, 16, updates=2, memory=2**23)
    stages = [rg.reuse(kinds[name], lanes, optax.sgd(1e-4)) for name in ("segments", "episodes")]
    return {
        name: trained(rg.score_function(kind, lanes), optax.sgd(1e-4), start=start) for name, kind in kinds.items()
    } | {
        "staged": trained(rg.staged(*stages, after=160 * lanes), start=start),
        "episodes.policy": lambda x: problem.policy(params, x.reshape(-1, 4)).mode(),
        "qreps.sampled": trained(qreps.sampled(problem, batch_size=lanes, inner_steps=5), start=start),
    }


def searches(size):
    """The size is 600 times the number of variables, or 120 times with no model."""

    def searched(variables, **options):
        box = rg.black_box(lambda x: -distance(x), np.zeros(variables))
        method = rg.evolution(box, **options)
        return lambda x: trained(method)(box.init(jax.random.fold_in(KEY, (x[0] > 0).astype(int))))

    return {
        "black_box, evolution": searched(max(size // 600, 2)),
        "evolution, no model": searched(max(size // 120, 2), model=False, growth=1),
    }


def tiny_language_problem(vocabulary):
    with tempfile.TemporaryDirectory() as folder:
        model = rg.lm.load(tiny_models.write(pathlib.Path(folder), tiny_models.config(size=vocabulary)))
    return rg.lm.problem(model, ["ab", "ba"], tiny_models.count_a, length=8, kl=0.1)


def language(size):
    problem = tiny_language_problem(size)
    params = problem.init(KEY)
    return {"lm.problem": trained(rg.auto(problem), start=lambda x: optax.tree.scale(1 + x[0] / 100, params))}


def sampling(_):
    def scored(make):
        return lambda x: make(x).log_prob(make(x).sample(KEY))

    names = "Categorical", "Bits", "Normal", "SquashedNormal"
    return {name: scored(getattr(distributions, name)) for name in names} | {
        "ClippedNormal": scored(lambda x: distributions.ClippedNormal(x, 0.0, -1, 1)),
        "RoundedNormal": scored(lambda x: distributions.RoundedNormal(x, 0.0, -3, 3)),
        "Sequences": scored(lambda x: distributions.Sequences(lambda tokens: jnp.outer(tokens, x), [1], 4)),
    }


def regularizers(_):
    maps = {
        "l1": L1,
        "simplex": prox.simplex(),
        "sparsity": prox.sparsity(zeros=0.9),
        "conjugate": prox.conjugate(L1),
        "moreau_envelope": prox.moreau_envelope(L1, 0.1),
        "custom": prox.custom(jnp.square, lambda x, step: x / (1 + 2 * step)),
        "an iterated sum": prox.l2_ball(1.0) + prox.box(-0.5, 0.5),
    }
    return {f"prox: {name}": regularizer.prox for name, regularizer in maps.items()} | {
        "a regularizer's value": L1.value,
        "prox.gradient_mapping": lambda x: prox.gradient_mapping(L1, x, x, 0.1),
        "prox.subdifferential_distance": lambda x: prox.subdifferential_distance(L1, x, x),
    }


def programs(_):
    def ball(x):
        return (x**2).mean() - 0.25

    known = {"inequality": ball, "inequality_multipliers": 1.0}
    return {
        "constraints.minimize": lambda x: constraints.minimize(distance, x, inequality=ball).x,
        "constraints.kkt": lambda x: constraints.kkt(distance, x, **known),
        "constraints.dual_function": lambda x: constraints.dual_function(distance, x, **known).value,
        "constraints.duality_gap": lambda x: constraints.duality_gap(distance, x, **known).gap,
    }


def tables(size):
    states = size // 4
    mdp, even = rg.mdp.random(KEY, states, 4), jnp.full((states, 4), 1 / size)
    batch = qreps.Batch(*(np.arange(size) % n for n in (states, 4, 2, states - 1, states)))
    z, (probabilities, next_states) = jnp.full(size, 1 / size), mdp.kernel
    softmax = jax.jit(jax.nn.softmax)
    calls = {
        "mdp.Tabular, solve": lambda q: rg.mdp.solve(rg.mdp.Tabular.sparse(next_states, probabilities, q, 0.9)).values,
        "mdp.value": lambda q: rg.mdp.value(mdp, softmax(q)),
        "mdp.state_values": lambda q: rg.mdp.state_values(mdp, softmax(q)),
        "mdp.occupancy": lambda q: rg.mdp.occupancy(mdp, softmax(q)),
        "qreps.exact": trained(qreps.exact(mdp, 0.1, 0.1)),
        "qreps.logistic_value": lambda q: qreps.logistic_value(q, 1.0),
        "qreps.optimal_policy": lambda q: qreps.optimal_policy(q, 1.0),
        "qreps.sample_weights": lambda q: qreps.sample_weights(q.ravel(), 1.0),
        "qreps.logistic_bellman_error": lambda q: qreps.logistic_bellman_error(mdp, q, 1.0, 1.0, reference=even),
        "qreps.optimal_occupancy": lambda q: qreps.optimal_occupancy(mdp, q, 1.0, 1.0, reference=even),
        "qreps.primal_objective": lambda q: qreps.primal_objective(mdp, softmax(q) / states, 1.0, 1.0, reference=even),
        "qreps.empirical_bellman_error": lambda q: qreps.empirical_bellman_error(q, batch, 0.9, 1.0, 1.0),
        "qreps.game": lambda q: qreps.game(q, z, batch, 0.9, 1.0, 1.0),
        "qreps.learner_loss": lambda q: qreps.learner_loss(q, z, batch, KEY, 0.9, 1.0),
    }
    return {name: lambda x, call=call: call(x.reshape(-1, 4)) for name, call in calls.items()}


def shifts(size):
    rows = np.random.default_rng(0).normal(size=(200, size))

    def loss(theta, z):
        return ((theta - z) ** 2).sum() / 2

    moved = performative.location_scale(loss, rows, lambda theta: theta / 2)
    others = {
        "strategic": performative.strategic(loss, rows, jnp.dot, 0.5),
        "reweighted": performative.reweighted(loss, rows, np.arange(200) % 2, lambda theta: theta[:2]),
    }
    options = {"learning_rate": 0.1, "batch_size": 16}
    names = "proximal_gradient", "accelerated_gradient", "clipped_gradient", "dual_averaging", "proximal_point"
    calls = {name: trained(getattr(performative, name)(moved, L1, **options)) for name in names}
    calls |= {name: trained(performative.proximal_gradient(problem, **options)) for name, problem in others.items()}
    calls["repeated_risk_minimization"] = trained(performative.repeated_risk_minimization(moved, batch_size=16))
    for name in ("risk", "instability", "contraction_rate"):
        calls[name] = functools.partial(getattr(performative, name), moved, L1, key=KEY, samples=16)
    return {f"performative.{name}": call for name, call in calls.items()}


def formulas(size):
    """The size is the number of points, in 4 dimensions."""
    loss = fex.least_squares(lambda u, key: jax.vmap(u)(fex.interior(key, size, 4)))
    laplacian, derivative = jax.vmap(fex.laplacian(distance)), jax.vmap(fex.derivative(distance, 0, 1))
    return {
        "fex.laplacian": lambda x: laplacian(x.reshape(-1, 4)),
        "fex.derivative": lambda x: derivative(x.reshape(-1, 4)),
        "fex.boundary": lambda x: x[0] + fex.boundary(KEY, size, 4),
        "fex.least_squares, interior": lambda x: loss(lambda point: point @ x[:4], KEY),
        "fex.mean_error": lambda x: fex.mean_error(x, 0.0),
    }


def eager_only(size):
    """These read their input, or the clock, or the disk."""
    plain, rows = rg.score_function(GAUSSIAN, 64), np.random.default_rng(0).normal(size=(size, 3))
    method = optax.chain(plain, optax.sgd(1e-4))
    run = rg.train(method, np.zeros(2), KEY, size, progress=False)

    def stored(x):
        with tempfile.TemporaryDirectory() as folder:
            rg.save(folder, x)
            return rg.load(folder)

    def drawn(_):
        from matplotlib.figure import Figure

        rg.plot.curves(run, ax=Figure().subplots())

    def studied(_):
        study = rg.Study(rg.black_box(None, np.zeros(size // 600 or 2)), KEY, batch_size=8)
        for _ in range(STEPS):
            study.tell(-((study.ask() - 1) ** 2).sum(1))

    def exported(_):
        with tempfile.TemporaryDirectory() as folder:
            rg.export(wide, wide.init(KEY), f"{folder}/policy.onnx")

    def language_exported(_):
        with tempfile.TemporaryDirectory() as folder:
            language.export(adapters, folder)

    def rendered(_):
        return rg.render(counting, counting.init(KEY), KEY, steps=size).frames

    kept = tempfile.TemporaryDirectory()
    rg.train(method, np.zeros(2), KEY, size, checkpoint=kept.name, progress=False)
    language = tiny_language_problem(size)
    adapters, lake = language.init(KEY), gymnasium.make("FrozenLake-v1", desc=["S" + "F" * (size - 2) + "G"])
    black = np.zeros((64, 64, 3), np.uint8)
    counting = rg.episodes(
        rg.Env(
            lambda key: (0, 0), lambda t, *_: (t + 1, t, 1, False), rg.spaces.Discrete(2), size, render=lambda _: black
        )
    )
    wide = rg.episodes("Pendulum-v1", nn.Sequential([nn.Dense(size), nn.relu, nn.Dense(1)]))
    return {
        "check": lambda x: rg.check(GAUSSIAN, x, KEY, 100),
        "compare": lambda x: rg.compare({"plain": plain}, x, KEY, 10)["variance"],
        "sweep": lambda x: rg.sweep(method, x, KEY, STEPS, seeds=4, progress=False).runs.params,
        "save, load": stored,
        "plot.curves": drawn,
        "Study": studied,
        "export": exported,
        "lm: export": language_exported,
        "load_run": lambda _: rg.load_run(kept.name),
        "render": rendered,
        "mdp.from_gymnasium": lambda _: rg.mdp.from_gymnasium(lake, 0.99),
        "performative.fit_shift": lambda _: performative.fit_shift(jnp.dot, [0.0, 1.0, 2.0], list(rows.T)),
        "mdp.random": lambda _: rg.mdp.random(KEY, size, 4),
        "mdp.chain, river_swim, grid_world": lambda _: (
            rg.mdp.chain(size),
            rg.mdp.river_swim(size),
            rg.mdp.grid_world(4, size),
        ),
        "fex.regression": lambda _: fex.regression(rows, rows[:, 0]).blocks,
    }


GROUPS = problems, methods, episodes, searches, language, sampling, regularizers, programs, tables, shifts, formulas
GROUPS += (eager_only,)
