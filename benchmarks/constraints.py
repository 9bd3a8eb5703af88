"""Constrained minimization against SciPy and Cooper, and what a cost limit adds to an estimator.

The `hs_` parts and `safe_policy` count failures; the other parts measure time. Peers get exact
derivatives, compiled where they take functions, and all that is compared with SciPy runs in float64.
"""

import functools
import importlib
import importlib.util
import itertools
import math
import pathlib
import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse.linalg
from jax.flatten_util import ravel_pytree

import regrew as rg
from regrew.constraints import feasibility, kkt, lagrangian, minimize


def compiled(function):
    jitted = jax.jit(function)
    return lambda *args: np.asarray(jitted(*args))


@functools.cache
def for_scipy(f, inequality, equality):
    kinds = {"ineq": inequality and (lambda *args: -inequality(*args)), "eq": equality}
    limits = [{"type": k, "fun": compiled(c), "jac": compiled(jax.jacobian(c))} for k, c in kinds.items() if c]
    return compiled(f), compiled(jax.grad(f)), limits


def slsqp(f, inequality, equality, bounds, tolerance):
    """Returns `solve(x0, *args)`. The functions take `(x, *args)` and compile once."""
    value, gradient, limits = for_scipy(f, inequality, equality)
    options = {
        "bounds": bounds and scipy.optimize.Bounds(*bounds),
        "options": {"ftol": tolerance, "maxiter": 1000},
    }

    def solve(x0, *args):
        constraints = [limit | {"args": args} for limit in limits]
        return scipy.optimize.minimize(value, x0, args, "SLSQP", gradient, constraints=constraints, **options)

    return solve


def hs71(x, *_):
    return x[0] * x[3] * x[:3].sum() + x[2]


def hs71_product(x, least=25.0):
    return least - x.prod()


def hs71_sphere(x, *_):
    return x @ x - 40


def small():
    """HS71 once, and with 1,000 values of its limit."""
    with jax.enable_x64():
        start, box = jnp.array([1.0, 5.0, 5.0, 1.0]), rg.prox.box(1, 5)
        theirs = functools.partial(slsqp(hs71, hs71_product, hs71_sphere, (1, 5), 1e-9), np.asarray(start))

        def ours(least=25.0):
            product = functools.partial(hs71_product, least=least)
            return minimize(hs71, start, inequality=product, equality=hs71_sphere, regularizer=box)

        calls = {"one program, eager": ours, "one program, under jit": functools.partial(jax.jit(ours), 25.0)}
        *costs, peer = harness.side_by_side(*calls.values(), theirs)
        for work, cost in zip(calls, costs, strict=True):
            yield harness.row(work, "SLSQP", cost, peer, difference=float(abs(ours().x - theirs().x).max()))

        limits, many = np.linspace(20, 30, harness.sized(smoke=4, cpu=1000)), jax.jit(jax.vmap(ours))
        costs = harness.side_by_side(lambda: many(limits), lambda: [theirs(least).x for least in limits])
        found = many(limits)
        assert found.success.all()
        yield harness.row(f"{len(limits):,} programs", "SLSQP", *costs, iterations=int(found.iterations.max()))


def large_program(xp, weights, target):
    """Smooths a signal under limits on three of its moments, in `xp`: jax.numpy or torch."""

    def f(x):
        return (weights * (x - target) ** 2).sum() / 2 + ((x[1:] - x[:-1]) ** 2).sum()

    def g(x):
        return xp.stack([(x**2 - 0.5).sum(), (xp.exp(x) - 1.1).sum(), (x**4 - 0.5).sum()]) / len(x) ** 0.5

    return f, g


def trust_constr(f, g, size):
    """Returns `solve(steps, done)`, which gives the steps taken until `done(x, multipliers)`, or None."""

    def hessian(function):
        product = compiled(lambda v, x, *rest: jax.jvp(lambda x: jax.grad(function)(x, *rest), (x,), (v,))[1])
        return lambda *at: scipy.sparse.linalg.LinearOperator(
            (size, size), lambda v: product(np.asarray(v, float).ravel(), *at), dtype=float
        )

    value, gradient, rows = compiled(f), compiled(jax.grad(f)), compiled(jax.jacrev(g))
    limit = scipy.optimize.NonlinearConstraint(compiled(g), -np.inf, 0, rows, hessian(lambda x, y: y @ g(x)))
    curvature = hessian(f)

    def solve(steps, done, radius, barrier):
        options = {"maxiter": steps, "gtol": 0, "xtol": 0, "initial_tr_radius": radius}
        result = scipy.optimize.minimize(
            *(value, np.zeros(size), (), "trust-constr", gradient, curvature),
            constraints=limit,
            options=options | {"initial_barrier_parameter": barrier, "initial_barrier_tolerance": 1.0},
            callback=lambda x, state: done(x, state.v[0]),
        )
        return result.nit if done(result.x, result.v[0]) else None

    return solve


def cooper_descent(weights, target):
    """Likewise: Cooper's alternating projected ascent and descent with momentum."""
    import cooper
    import torch

    f, g = large_program(torch, torch.tensor(weights), torch.tensor(target))

    class Program(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            self.multiplier = cooper.multipliers.DenseMultiplier(3, dtype=torch.float64)
            self.limits = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=self.multiplier)

        def compute_cmp_state(self, x):
            return cooper.CMPState(f(x), {self.limits: cooper.ConstraintState(violation=g(x))})

    def solve(steps, done, rate, dual_rate):
        program, x = Program(), torch.zeros(len(target), dtype=torch.float64, requires_grad=True)
        optimizer = cooper.optim.AlternatingDualPrimalOptimizer(
            cmp=program,
            primal_optimizers=torch.optim.SGD([x], rate, momentum=0.6),
            dual_optimizers=torch.optim.SGD(program.dual_parameters(), dual_rate, maximize=True),
        )
        for step in range(1, steps + 1):
            if not optimizer.roll(compute_cmp_state_kwargs={"x": x}).loss.isfinite():
                break
            if step % 5 == 0 and done(x.detach().numpy(), program.multiplier.weight.detach().numpy()):
                return step
        return None

    return solve


def large(residual=1e-4):
    """Time to one KKT residual. Each peer is tuned on a grid, then timed for just the steps that it needs."""
    size, rng = harness.sized(smoke=300, cpu=100_000), np.random.default_rng(0)
    weights, target = rng.uniform(1, 100, size), rng.normal(size=size)
    with jax.enable_x64():
        f, g = large_program(jnp, jnp.asarray(weights), jnp.asarray(target))
        start = jnp.zeros(size)

        def done(x, multipliers):
            return bool(kkt(f, x, inequality=g, inequality_multipliers=multipliers).residual <= residual)

        def ours(tolerance):
            return minimize(f, start, inequality=g, tolerance=tolerance)

        tolerance = next(t for t in 10.0 ** -np.arange(5, 12) if ours(t).kkt.residual <= residual)
        found = ours(tolerance)
        peers = {
            "trust-constr": (trust_constr(f, g, size), 60, itertools.product([size**0.5], [0.1, 1e-5])),
            "Cooper": (
                cooper_descent(weights, target),
                600,
                itertools.product([2e-3, 3e-3, 5e-3], [3.0, 2.0, 5.0]),
            ),
        }
        for name, (solve, steps, grid) in peers.items():
            best = None
            for setting in grid:
                if taken := solve(steps, done, *setting):
                    steps, best = taken, setting
            costs = harness.side_by_side(
                lambda: ours(tolerance),
                *[functools.partial(solve, steps, lambda *_: False, *best)] if best else [],
            )
            peer = costs[1] if best else harness.Cost(math.inf)
            work = {"Newton steps": int(found.iterations), "products": int(found.hessian_products)}
            yield harness.row(
                f"{size:,} variables", name, costs[0], peer, **work, **{"peer steps": steps, "setting": best}
            )


def overhead():
    """A step with one cost limit against a step without: a ratio of 1/1.2 = 0.83 is 20% more."""

    def gaussian(cost):
        return rg.Problem(
            lambda mean, key: mean + jax.random.normal(key, mean.shape),
            lambda mean, x: -jnp.sum((x - mean) ** 2) / 2,
            score=lambda x: -jnp.sum((x - 2) ** 2),
            cost=cost,
        )

    cases = {
        "Gaussian, 100 parameters": (gaussian, lambda _, x: x.sum(), 1.0, 256),
        "CartPole": (
            lambda cost: rg.episodes("CartPole-v1", cost=cost),
            lambda obs, *_: obs[0] ** 2,
            0.01,
            64,
        ),
    }
    key, steps = jax.random.key(0), harness.sized(smoke=2, cpu=50)

    def trained(method):
        """Jitted, so that tracing is no part of a step's time."""
        return jax.jit(lambda params, key: rg.train(method, params, key, steps).params)

    for (name, (make, cost, limit, batch)), estimator in itertools.product(cases.items(), [rg.score_function, rg.page]):
        free, costly = make(None), make(cost)
        params = free.init(key) if hasattr(free, "init") else jnp.zeros(100)
        if estimator is rg.page:  # as in the paper, so that both methods refresh at the same steps
            estimator, name = functools.partial(rg.page, refresh_probability=0.2), f"{name}, PAGE"
        # So small a rate keeps the two runs' episodes equally long.
        methods = [
            optax.chain(each, optax.sgd(1e-9))
            for each in (lagrangian(costly, limit, batch, estimator=estimator), estimator(free, batch))
        ]
        calls = [functools.partial(trained(method), params, key) for method in methods]
        yield harness.row(f"{steps} steps of {name}", "no constraint", *harness.side_by_side(*calls))


def sif2jax_problems(numbers):
    """Yields (number, problem). Importing all of sif2jax is slow and turns x64 on, so load single files."""
    package = importlib.util.find_spec("sif2jax")
    root = pathlib.Path(package.origin).parent
    for number in numbers:
        for path in root.glob(f"cutest/*/hs{number}.py"):
            parts = path.relative_to(root.parent).with_suffix("").parts
            for depth in range(1, len(parts)):
                spec = importlib.machinery.ModuleSpec(".".join(parts[:depth]), None, is_package=True)
                spec.submodule_search_locations = [str(root.parent.joinpath(*parts[:depth]))]
                sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
            yield number, getattr(importlib.import_module(".".join(parts)), f"HS{number}")()


def is_local_minimum(f, g, h, bounds, x):
    """Judges by SLSQP from random starts in a small box around x: none may end at a feasible, lower point."""
    reach, rng = 1e-2 * np.maximum(np.abs(x), 0.1), np.random.default_rng(0)
    low, high = bounds or (-np.inf, np.inf)
    low, high = np.maximum(low, x - reach), np.minimum(high, x + reach)
    solve, violation = slsqp(f, g, h, (low, high), 1e-12), largest_violation(g, h)
    if violation(x) > 1e-6:
        return False
    least = float(f(x)) - 1e-6 * max(1, abs(float(f(x))))
    ends = (solve(rng.uniform(low, high)) for _ in range(8))
    return not any(end.fun < least and violation(end.x) <= max(violation(x), 1e-10) for end in ends)


def largest_violation(g, h):
    return lambda x: max(np.max(g(x), initial=0) if g else 0, np.max(np.abs(h(x)), initial=0) if h else 0)


def attempts(problem):
    """Returns the recorded value, each solver's value or ∞ if it failed, and whether its success was false."""
    level, above = problem.constraint(problem.y0) if hasattr(problem, "constraint") else (None, None)
    h = None if level is None else jax.jit(lambda x: ravel_pytree(problem.constraint(x)[0])[0])
    g = None if above is None else jax.jit(lambda x: -ravel_pytree(problem.constraint(x)[1])[0])
    f, bounds = jax.jit(lambda x: problem.objective(x, problem.args)), problem.bounds
    ours = minimize(f, problem.y0, inequality=g, equality=h, regularizer=bounds and rg.prox.box(*bounds))
    theirs = slsqp(f, g, h, bounds, 1e-9)(np.asarray(problem.y0, float))
    ends = [(bool(result.success), np.asarray(result.x)) for result in (ours, theirs)]
    values = [float(f(x)) if success and largest_violation(g, h)(x) < 1e-6 else math.inf for success, x in ends]
    false = [success and not is_local_minimum(f, g, h, bounds, x) for success, x in ends]
    recorded = problem.expected_objective_value
    return math.nan if recorded is None else float(recorded), values, false


def hock_schittkowski(numbers):
    """Problems from their standard starts, as sif2jax states them."""
    results = {}
    with jax.enable_x64():
        for number, problem in sif2jax_problems(harness.sized(smoke=[35], cpu=numbers)):
            results[number] = attempts(problem)
            print(f"HS{number}: {results[number]}", flush=True)

    def misses(value, target):
        return not math.isnan(target) and not (value < math.inf and value <= target + 1e-5 * max(1, abs(target)))

    failures = {
        "misses of the recorded value": lambda recorded, values, _, side: misses(values[side], recorded),
        "misses of the better solver's value": lambda _, values, __, side: misses(values[side], min(values)),
        "false successes": lambda _, __, false, side: false[side],
    }
    for name, failed in failures.items():
        ours, theirs = ([n for n, result in results.items() if failed(*result, side)] for side in (0, 1))
        work = f"{len(results)} problems, {name}"
        yield harness.row(work, "SLSQP", len(ours), len(theirs), "failures", failed=ours, **{"peer failed": theirs})


def hs_developed():
    """Problems 30 to 64, on which the method was developed."""
    yield from hock_schittkowski(range(30, 65))


def hs_tuned():
    """The other even-numbered problems, on which its scaling was tuned."""
    yield from hock_schittkowski([number for number in range(2, 120, 2) if not 30 <= number <= 64])


def hs_held_out():
    """The other odd-numbered problems."""
    yield from hock_schittkowski([number for number in range(1, 120, 2) if not 30 <= number <= 64])


def safe_policy():
    """A 3-state MDP whose best policy under a limit takes action 1 in state 0 with probability 0.0785."""
    transitions = [
        [[0.9, 0.1, 0], [0.2, 0.8, 0]],
        [[0.7, 0.3, 0], [0, 0.4, 0.6]],
        [[0, 0.5, 0.5], [0.3, 0, 0.7]],
    ]
    mdp = rg.mdp.Tabular(transitions, [[0.3, 0], [0.5, 0], [0.2, 1]], 0.9, [1, 0, 0])
    problem = rg.episodes(mdp, discount=0.9, cost=lambda obs, action, next_obs: action == 1)
    steps, seeds = harness.sized(smoke=(5, 1), cpu=(1000, 10))

    def errors(update):
        method = optax.chain(
            lagrangian(problem, 4, 128, update=update), optax.adam(optax.linear_schedule(0.05, 0, steps))
        )
        for key in map(jax.random.key, range(seeds)):
            run = rg.train(method, problem.init(key), key, steps, progress=False)
            yield (
                abs(np.exp(problem.policy(run.params, 0).log_prob(1)) - 0.07848066),
                feasibility(run).multiplier,
            )

    (ours, multipliers), (theirs, _) = (np.array(list(errors(rule))).T for rule in (None, rg.constraints.plain(0.002)))
    details = {
        "worst error": ours.max(),
        "multipliers": f"{multipliers.min():.3f} to {multipliers.max():.3f}",
    }
    yield harness.row(
        f"{seeds} seeds, to 0.02",
        "plain ascent",
        int((ours > 0.02).sum()),
        int((theirs > 0.02).sum()),
        "failures",
        **details,
    )


if __name__ == "__main__":
    harness.run(small, large, overhead, hs_developed, hs_tuned, hs_held_out, safe_policy)
