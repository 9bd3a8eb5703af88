"""1,000 searches of a JAX score under `vmap`, against evosax's CMA-ES, for the same number of evaluations.

Each search minimizes its own shifted and rotated ellipsoid (condition 1e4) from 0 with a spread of 1, in float32, with
the usual population. evosax never restarts, so the like method is `evolution(model=False, growth=1)`. The median error
of the best points shows that both did the work.
"""

import math

import harness
import jax
import jax.numpy as jnp
import numpy as np
from evosax.algorithms import CMA_ES
from scipy import stats

import regrew as rg


def side_by_side(n, **options):
    searches, generations = harness.sized(smoke=(4, 5), cpu=(1000, 20 * n))
    matrix, population = stats.ortho_group.rvs(n, random_state=0) * np.logspace(0, 2, n), 4 + int(3 * math.log(n))
    keys, centres = jax.random.split(jax.random.key(0), searches), jax.random.normal(jax.random.key(1), (searches, n))

    def loss(x, centre):
        return (((x - centre) @ matrix) ** 2).sum(-1)

    def ours(key, centre):
        problem = rg.black_box(lambda x: -loss(x, centre), jnp.zeros(n), spread=1)
        run = rg.train(rg.evolution(problem, model=False, **options), problem.init(key), key, generations)
        return loss(problem.point(run.params), centre)

    def theirs(key, centre):
        strategy = CMA_ES(population_size=population, solution=jnp.zeros(n))
        params = strategy.default_params

        def generation(state, key):
            points, state = strategy.ask(key, state, params)
            return strategy.tell(key, points, loss(points, centre), state, params)[0], None

        state = strategy.init(key, jnp.zeros(n), params)
        return jax.lax.scan(generation, state, jax.random.split(key, generations))[0].best_fitness

    errors = {}

    def call(name, search):
        mapped = jax.jit(jax.vmap(search))
        return lambda: errors.update({name: float(np.median(mapped(keys, centres)))})

    costs = harness.side_by_side(call("error", ours), call("peer error", theirs))
    return harness.row(
        f"{searches} searches, {n} variables, {options or 'growing restarts'}", "evosax", *costs, **errors
    )


def fixed():
    for n in harness.sized(smoke=[5], cpu=[5, 10, 20]):
        yield side_by_side(n, growth=1)


def growing():
    yield side_by_side(10)


if __name__ == "__main__":
    harness.run(fixed, growing)
