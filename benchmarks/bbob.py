"""`rg.black_box` under `auto` against `cma` with restarts (IPOP), in evaluations, on the 24 BBOB functions.

Both start at the same random point of [−4, 4]ᵈ, know the bounds ±5, and have 2,000 evaluations a dimension. The targets
are 10, 1, ..., 1e-8 above the optimum, and a miss costs twice the budget. Each run is saved as it ends and never
repeated, so the script can be stopped and started. Instance 1 was used for tuning.
"""

import argparse
import functools
import itertools

import ioh
import ledger
import numpy as np

TARGETS = 10.0 ** np.arange(1, -9, -1)
BUDGET = 2000  # for each dimension


class Finished(Exception):
    """The last target is reached, or the budget is spent."""


class Counted:
    """A BBOB function that notes the evaluation at which each target is first reached."""

    def __init__(self, function, instance, dimension):
        self.function, self.budget = ioh.get_problem(function, instance, dimension), BUDGET * dimension
        self.random = np.random.default_rng([function, instance, dimension])
        self.optimum, self.count, self.hits = self.function.optimum.y, 0, []

    def start(self):
        return self.random.uniform(-4, 4, self.function.meta_data.n_variables)

    @property
    def finished(self):
        return len(self.hits) == len(TARGETS) or self.count >= self.budget

    def __call__(self, x):
        value = self.function(x)
        if not self.finished:
            self.count += 1
            self.hits += [self.count] * int((value - self.optimum <= TARGETS[len(self.hits) :]).sum())
        return value


def cma(counted):
    import cma

    def objective(x):
        if counted.finished:
            raise Finished
        return counted(x)

    options = {"bounds": [-5, 5], "verbose": -9, "seed": 1 + counted.function.meta_data.instance}
    try:  # a step of 2 and a fresh start for each restart, as in cma's own BBOB experiments
        cma.fmin2(objective, counted.start, 2, options, restarts=20)
    except Finished:
        return


CURRENT = []


@functools.cache
def stepper(dimension):
    """Returns a search's functions, compiled once for all the runs in a dimension."""
    import jax

    import regrew as rg

    jax.config.update("jax_enable_x64", True)
    score = rg.host(lambda batch: [-CURRENT[0](x) for x in batch])

    def search(start):
        problem = rg.black_box(score, start, low=-5, high=5)
        return problem, rg.auto(problem)

    @jax.jit
    def first(start, key):
        problem, method = search(start)
        return problem.init(key), method.init(problem.init(key))

    @jax.jit
    def advance(start, position, key):
        method = search(start)[1]
        step = lambda position, key: (rg.step(method, *position, key)[:2], None)  # noqa: E731
        return jax.lax.scan(step, position, jax.random.split(key, 50))[0]

    return first, advance


def regrew(counted):
    import jax

    CURRENT[:], start = [counted], counted.start()
    first, advance = stepper(len(start))
    key = jax.random.key(counted.function.meta_data.instance)
    position = first(start, key)
    while not counted.finished:
        position = jax.block_until_ready(advance(start, position, jax.random.fold_in(key, counted.count)))


def results(solver, cases, folder):
    """Returns the evaluations to each target reached, by case, running those that the folder lacks."""

    def hits(case):
        solver(counted := Counted(*case))
        return counted.hits

    path = folder / f"bbob-{solver.__name__}.jsonl"
    return {case: ledger.kept(path, case, functools.partial(hits, case)) for case in cases}


def line(name, cases, ours, theirs):
    def cost(found):
        rows = [found[case] + [2 * BUDGET * case[2]] * (len(TARGETS) - len(found[case])) for case in cases]
        return np.exp(np.log(rows).mean())

    reached = [sum(len(found[case]) for case in cases) for found in (ours, theirs)]
    cells = name, f"{cost(ours):.0f}", f"{cost(theirs):.0f}", f"{cost(theirs) / cost(ours):.2f}", *reached
    print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[5, 10, 20])
    parser.add_argument("--instances", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--functions", type=int, nargs="+", default=range(1, 25))
    parser.add_argument("--peer-only", action="store_true")
    ledger.add_arguments(parser)
    given = parser.parse_args()
    cases = [(f, i, d) for d, i, f in itertools.product(given.dimensions, given.instances, given.functions)]
    cases = [(1, 1, 2)] if given.smoke else cases
    theirs = results(cma, cases, given.out)
    if not given.peer_only:
        ours = results(regrew, cases, given.out)
        print("| | evaluations | cma's | ratio | targets reached | cma's |\n|-|-|-|-|-|-|")
        for name, place in (("f{}", 0), ("{} dimensions", 2)):
            for value in sorted({case[place] for case in cases}):
                line(name.format(value), [case for case in cases if case[place] == value], ours, theirs)
        line("all", cases, ours, theirs)
