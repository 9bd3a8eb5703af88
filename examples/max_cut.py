"""Max-cut: one independent bit for each node says which side it is on."""

import jax
import numpy as np

import regrew as rg


def random_graph(nodes, density=0.3):
    upper = np.triu(np.random.default_rng(0).random((nodes, nodes)) < density, 1)
    return (upper | upper.T).astype(np.float32)


def max_cut(adjacency):
    return rg.Problem(
        sample=lambda logits, key: rg.distributions.Bits(logits).sample(key),
        log_prob=lambda logits, sides: rg.distributions.Bits(logits).log_prob(sides),
        score=lambda sides: sides @ adjacency @ (1 - sides),
    )


def solve(adjacency, steps=1000):
    problem = max_cut(adjacency)
    run = rg.train(rg.auto(problem), np.zeros(len(adjacency)), jax.random.key(0), steps)
    drawn = rg.draw(problem, run.params, jax.random.key(1), samples=100)
    return drawn.x[drawn.reward.argmax()], drawn.reward.max()


if __name__ == "__main__":
    graph = random_graph(100)
    print(f"cut {solve(graph)[1]:.0f} of {graph.sum() / 2:.0f} edges")
