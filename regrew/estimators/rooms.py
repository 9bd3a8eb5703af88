"""Estimators whose cost follows the length of the episodes, and not their time limit.

A batch's arrays have a fixed length. So the step is compiled for a few lengths, or rooms, and tried in the shortest
first. Episodes that outgrow a room give NaN, and the step is taken again, with the same key, in the next.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate

import jax.numpy as jnp

from regrew.core import chain, reports
from regrew.core.control import any_across_vmap, branch, select
from regrew.core.reports import Status
from regrew.core.types import Key, Method, Params, Tree
from regrew.estimators import base
from regrew.problems.base import BaseProblem, traits_of

type _Factory[**P] = Callable[Concatenate[BaseProblem, P], Method]


def in_rooms[**P](factory: _Factory[P], *, estimates: bool = True) -> _Factory[P]:
    """Makes the methods of `factory(problem, ...)` try the problem's rooms. See `base.sampling` for `estimates`."""

    @functools.wraps(factory)
    def make(problem: BaseProblem, *args: P.args, **keywords: P.kwargs) -> Method:
        if not (rooms := traits_of(problem).rooms):
            return factory(problem, *args, **keywords)
        methods: list[Any] = [factory(problem.replace(room=room), *args, **keywords) for room in rooms]

        def advance(updates: Tree, state: Tree, params: Params, key: Key) -> tuple[Tree, Tree]:
            def attempt(method: Any, *larger: Any) -> tuple[Tree, Tree]:
                result = _, after = method.update(updates, state, params, key=key, notes=chain.Notes())
                if not larger:
                    return result
                failed = jnp.asarray(reports.merged(after).status) == Status.NOT_FINITE
                return branch(any_across_vmap(failed), lambda: select(failed, attempt(*larger), result), lambda: result)

            return attempt(*methods)

        return base.sampling(methods[0].init, advance, estimates=estimates)

    return make
