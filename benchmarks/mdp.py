"""Tabular MDPs against QuantEcon and mdpsolver, an exact Q-REPS round against CVXPY, and sampled Q-REPS.

Each solver's values are checked to be within the same tolerance, and building a model is never timed.
"""

import functools
import itertools
import math
import statistics

import cvxpy
import flax.linen as nn
import harness
import jax
import mdpsolver
import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

import regrew as rg

TOLERANCE = 1e-3


def as_matrix(mdp):
    """Returns the transitions as a float64 (S·A, S) matrix."""
    probabilities, next_states = (np.asarray(table) for table in mdp.kernel)
    probabilities = probabilities / probabilities.sum(-1, keepdims=True, dtype=float)
    rows = np.arange(mdp.rewards.size).repeat(probabilities.shape[-1])
    matrix = sparse.csr_matrix((probabilities.ravel(), (rows, next_states.ravel())), (mdp.rewards.size, mdp.n_states))
    matrix.eliminate_zeros()
    return matrix


class Model:
    """One MDP in the peers' formats. Their methods return a solve that has not been run before."""

    def __init__(self, mdp, dense=False):
        self.matrix, self.rewards, self.dense = as_matrix(mdp), np.asarray(mdp.rewards, float), dense
        self.discount = 1 - float(mdp.stopping)

    @functools.cached_property
    def program(self):
        if self.dense:
            return DiscreteDP(self.rewards, self.matrix.toarray().reshape(*self.rewards.shape, -1), self.discount)
        return DiscreteDP(
            self.rewards.ravel(), self.matrix, self.discount, *np.indices(self.rewards.shape).reshape(2, -1)
        )

    @functools.cached_property
    def lists(self):
        def nested(entries):
            entries, ends, actions = entries.tolist(), self.matrix.indptr.tolist(), self.rewards.shape[1]
            rows = [entries[start:end] for start, end in itertools.pairwise(ends)]
            return [rows[start : start + actions] for start in range(0, len(rows), actions)]

        return {"tranMatProbs": nested(self.matrix.data), "tranMatColumns": nested(self.matrix.indices)}

    def quantecon(self, epsilon, method, k=20):
        program, most = self.program, 250 if method == "pi" else 10**6  # policy iteration can cycle among ties
        return lambda: program.solve(method, epsilon=epsilon, max_iter=most, k=k).v

    def mdpsolver(self, epsilon, algorithm, update="standard", parallel=True):
        model = mdpsolver.model()
        model.mdp(discount=self.discount, rewards=self.rewards.tolist(), **self.lists)

        def solve():
            model.solve(algorithm, epsilon, update, parallel=parallel)
            return model

        return solve


PEERS = [
    ("quantecon", "mpi", 5),
    ("quantecon", "mpi", 10),
    ("quantecon", "mpi", 20),
    ("quantecon", "pi"),
    ("quantecon", "vi"),
    ("mdpsolver", "mpi", "standard", True),
    ("mdpsolver", "mpi", "standard", False),
    ("mdpsolver", "mpi", "gs", False),
    ("mdpsolver", "vi", "standard", True),
]


def peer_seconds(peer, models, truths, tolerance, epsilon):
    """Returns the best time of a peer's loop over models, at the loosest ε that meets the tolerance."""
    times = []
    while len(times) < harness.sized(smoke=1, cpu=10) and sum(times) < 0.5:
        solves, results = [getattr(model, peer[0])(epsilon, *peer[1:]) for model in models], []
        times.append(harness.seconds(lambda: results.extend(solve() for solve in solves)))  # noqa: B023
    values = [result if peer[0] == "quantecon" else result.getValueVector() for result in results]
    if np.abs(np.array(values) - truths).max() <= tolerance:
        return min(times)
    return peer_seconds(peer, models, truths, tolerance, epsilon / 2) if epsilon > tolerance / 2 else math.inf


def compare(work, solve, mdp, models, truths, peers, tolerance=TOLERANCE):
    """Returns the row for `solve` against the fastest of `peers`, and the peers from fastest to slowest."""
    error = float(np.abs(np.asarray(solve(mdp)) - truths).max())
    assert error <= tolerance
    (ours,) = harness.side_by_side(lambda: solve(mdp), budget=0.5)
    times = {peer: peer_seconds(peer, models, truths, tolerance, 2 * tolerance) for peer in peers}
    ranked = sorted(peers, key=times.get)
    details = {
        "error": error,
        "bytes a transition": harness.working_memory(solve, mdp) / mdp.kernel.probabilities.size,
    }
    return harness.row(work, " ".join(map(str, ranked[0])), ours.warm, times[ranked[0]], **details), ranked


def optimal_values(mdp, tolerance=TOLERANCE):
    return rg.mdp.solve(mdp, tolerance=tolerance).values


def true_values(model, mdp, tolerance=TOLERANCE):
    """Returns values from a float64 solve, once SciPy has confirmed their Bellman residual."""
    with jax.enable_x64():
        probabilities, next_states = (np.asarray(table) for table in mdp.kernel)
        exact = rg.mdp.Tabular.sparse(next_states, probabilities.astype(float), model.rewards, model.discount)
        values = np.asarray(rg.mdp.solve(exact, tolerance=tolerance / 1e3).values)
    q = model.rewards + model.discount * (model.matrix @ values).reshape(model.rewards.shape)
    assert np.abs(q.max(1) - values).max() / (1 - model.discount) < tolerance / 20
    return values


def warm_up_numba():
    for dense in (False, True):
        for method in ("mpi", "pi", "vi"):
            Model(rg.mdp.chain(), dense).quantecon(TOLERANCE, method)()


def solve():
    """Sparse MDPs. The peers' four best methods go on to the second size, and the best one to the last."""
    warm_up_numba()
    # At a discount of 0.99 the peers would need many minutes for the largest grid.
    families = {
        "random": lambda n: rg.mdp.random(jax.random.key(0), n, 4, 0.99),
        "grid": lambda n: rg.mdp.grid_world(math.isqrt(n), math.isqrt(n), 0.99 if n < 10**6 else 0.9),
    }
    for family, make in families.items():
        peers = PEERS
        for size in harness.sized(smoke=[100, 400], cpu=[1024, 50_176, 1_000_000]):
            mdp = make(size)
            model = Model(mdp)
            work = f"{family}, {size:,} states, discount {model.discount:.2f}"
            row, ranked = compare(work, optimal_values, mdp, [model], true_values(model, mdp), peers)
            ranked = [peer for peer in ranked if peer != ("quantecon", "pi")]  # its factors outgrow memory
            peers = ranked[: 4 if peers is PEERS else 1]
            yield row


def float64():
    """A random MDP in float64, at a loose and a tight tolerance. Each peer's method is tried at each."""
    warm_up_numba()
    size = harness.sized(smoke=100, cpu=30_000)
    # QuantEcon's policy iteration fills in its factors here, and its value iteration takes 500 sweeps.
    peers = [peer for peer in PEERS if peer[:2] not in {("quantecon", "pi"), ("quantecon", "vi")}]
    with jax.enable_x64():
        mdp = rg.mdp.random(jax.random.key(0), size, 6, 0.98, successors=4)
        model = Model(mdp)
        for tolerance in (TOLERANCE, 1e-8):
            work = f"random, {size:,} states, float64, within {tolerance:g}"
            solve = functools.partial(optimal_values, tolerance=tolerance)
            yield compare(work, solve, mdp, [model], true_values(model, mdp, tolerance), peers, tolerance)[0]


def batch():
    """Small dense MDPs under vmap, against a loop."""
    warm_up_numba()
    count = harness.sized(smoke=3, cpu=1000)
    for size in harness.sized(smoke=[10], cpu=[10, 30]):
        draw = functools.partial(rg.mdp.random, n_states=size, n_actions=4, successors=size)
        mdps = jax.vmap(draw)(jax.random.split(jax.random.key(0), count))
        arrays = jax.device_get(mdps)
        models = [Model(jax.tree.map(lambda leaf, i=i: leaf[i], arrays), dense=True) for i in range(count)]
        truths = np.array([model.program.solve("pi").v for model in models])
        dense = jax.vmap(lambda mdp: rg.mdp.Tabular(mdp.transitions, mdp.rewards, 0.95))(mdps)
        peers = [peer for peer in PEERS if peer != ("quantecon", "vi")]  # its sup-norm test takes 200 sweeps
        work = f"{count:,} MDPs of {size} states"
        yield compare(work, jax.jit(jax.vmap(optimal_values)), dense, models, truths, peers)[0]


def primal(mdp, eta, alpha, reference):
    """Returns the first round's primal in CVXPY, and its occupancy, scaled to have entries near 1."""
    (states, actions), scale = mdp.rewards.shape, mdp.rewards.size
    p, discount = cvxpy.Variable(scale), float(mdp.discount)
    visits = sparse.kron(sparse.eye(states), np.ones((1, actions)), "csr")
    objective = (
        np.asarray(mdp.rewards, float).ravel() @ p
        - cvxpy.sum(cvxpy.rel_entr(p, scale * reference.ravel())) / eta
        - cvxpy.sum(cvxpy.rel_entr(p, visits.T @ (visits @ p) / actions)) / alpha
    )
    flow = (visits - discount * as_matrix(mdp).T) @ p == scale * (1 - discount) * np.asarray(mdp.initial, float)
    return cvxpy.Problem(cvxpy.Maximize(objective), [flow]), p


def exact_round():
    """One round of exact Q-REPS. CVXPY's time is its solver's alone, without building the problem."""
    size = harness.sized(smoke=30, cpu=1000)
    for successors in harness.sized(smoke=[5], cpu=[2, 5]):
        mdp = rg.mdp.random(jax.random.key(0), size, 4, successors=successors)
        logits = jax.numpy.zeros(mdp.rewards.shape)
        method = rg.qreps.exact(mdp, 5.0, 5.0)
        state = method.init(logits)
        step = functools.partial(method.update, None, state, logits)
        (ours,) = harness.side_by_side(step)
        policy = np.asarray(jax.nn.softmax(step()[0]))

        problem, p = primal(mdp, 5.0, 5.0, np.exp(np.asarray(state.log_occupancy, float)))
        results = []
        for solver, options in {"CLARABEL": {}, "SCS": {"time_limit_secs": 15}}.items():
            try:
                problem.solve(solver, **options)
            except cvxpy.SolverError:
                continue
            gap = np.abs(
                p.value.reshape(policy.shape) - p.value.reshape(policy.shape).sum(1, keepdims=True) * policy
            ).max()
            results.append((gap > 1e-2, problem.solver_stats.solve_time, solver, float(gap)))
        _, theirs, solver, gap = min(results)
        work = f"{size:,} states, {successors} successors"
        yield harness.row(work, f"CVXPY {solver}", ours.warm, theirs, compile=ours.compile, difference=gap)


def steps_to_solve(problem, step, init, seed, limit):
    """Returns the environment steps at the first of three evaluations in a row of 475 or more."""
    start_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    params = problem.init(start_key)
    state, due, passes = init(params), 2500, []
    for round_ in itertools.count():
        params, state, metrics = step(params, state, jax.random.fold_in(train_key, round_))
        taken = int(metrics["env_steps"])
        if taken >= due:
            due = (taken // 2500 + 1) * 2500
            score = rg.evaluate(problem, params, jax.random.fold_in(test_key, round_), samples=32).mean
            passes = [*passes, taken] if score >= 475 else []
            if len(passes) == 3:
                return passes[0]
        if taken >= limit and not passes:
            return math.inf


def cartpole():
    """Environment steps to solve CartPole-v1 with a 64×64 network: the median of 10 seeds."""
    network = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)])
    problem = rg.episodes("CartPole-v1", network)
    seeds, limit = harness.sized(smoke=(1, 100), cpu=(10, 200_000))

    def median_steps(method):
        step = jax.jit(functools.partial(rg.step, method))
        steps = [steps_to_solve(problem, step, method.init, seed, limit) for seed in range(seeds)]
        print(steps)
        return statistics.median(steps), f"{sum(map(math.isfinite, steps))} of {seeds}"

    ours, solved = median_steps(rg.qreps.sampled(problem))
    theirs, peer_solved = median_steps(rg.auto(problem))
    details = {"solved": solved, "peer solved": peer_solved}
    yield harness.row("qreps.sampled on CartPole-v1", "rg.auto", ours, theirs, "steps", **details)


if __name__ == "__main__":
    harness.run(solve, float64, batch, exact_round, cartpole)
