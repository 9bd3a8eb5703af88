"""A trace is reused exactly while the functions would give the same one."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from regrew import prox
from regrew.constraints.program import program_of

SETTINGS = {"shift": 0.0}


def traced(f, regularizer=None):
    return program_of(f, jnp.zeros(2), None, None, regularizer)


def at_ones(f):
    return float(traced(f).evaluate(jnp.ones(2))[0])


def test_equal_functions_share_a_trace():
    def make(weight):
        return traced(lambda x: weight * jnp.linalg.norm(x), prox.box(0, 1) + prox.l1(weight))

    assert make(2.0) is make(2.0)
    assert make(2.0) is not make(3.0)


def test_changes_to_what_a_function_reads_are_seen(monkeypatch):
    @dataclasses.dataclass
    class Model:
        scale: float

        def __call__(self, x):
            return self.scale * x.sum() + SETTINGS["shift"]

    model, weights, offset = Model(1.0), np.ones(2), 0.0
    f = functools.partial(lambda model, x: model(weights * x) + offset, model)
    assert at_ones(f) == 2
    offset = 1.0
    assert at_ones(f) == 3
    weights[0] = 2
    assert at_ones(f) == 4
    model.scale = 2.0
    assert at_ones(f) == 7
    monkeypatch.setitem(SETTINGS, "shift", 1.0)
    assert at_ones(f) == 8
