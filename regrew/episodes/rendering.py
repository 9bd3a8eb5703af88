"""Watching a policy: one episode as pictures, from the simulator's own renderer."""

from __future__ import annotations

import base64
import dataclasses
import io
import os
import pathlib
from typing import Any

import jax
import numpy as np

from regrew.core import checks, host, programs
from regrew.core.params import PolicyParams, as_params
from regrew.core.types import Key
from regrew.episodes.problem import episodes_in
from regrew.episodes.rollout import Cursor
from regrew.problems.base import BaseProblem

_MOST_A_SECOND = 50  # browsers slow down a GIF that is faster


@dataclasses.dataclass(frozen=True)
class Film:
    """An episode's pictures. A notebook plays it.

    Attributes:
        frames: RGB bytes, (steps + 1, height, width, 3), from the first state to the last.
        fps: The frames of one second.
        reward: The episode's undiscounted return.
    """

    frames: np.ndarray = dataclasses.field(repr=False)
    fps: float
    reward: float

    def gif(self) -> bytes:
        """Returns the film as a GIF that plays in real time, leaving out frames if it must."""
        image, gap = checks.optional("PIL.Image", "plot"), int(np.ceil(self.fps / _MOST_A_SECOND))
        first, *rest = map(image.fromarray, self.frames[::gap])
        first.save(
            file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000 * gap / self.fps, loop=0
        )
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the GIF to a file."""
        pathlib.Path(path).expanduser().write_bytes(self.gif())

    def _repr_html_(self) -> str:
        return f'<img src="data:image/gif;base64,{base64.b64encode(self.gif()).decode()}" alt="an episode">'


def render(
    problem: BaseProblem, params: PolicyParams, key: Key, *, greedy: bool = False, steps: int = 1000, **options: Any
) -> Film:
    """Runs one episode and draws it with the simulator's own renderer.

    Args:
        problem: Made by `episodes`.
        params: The policy's parameters.
        key: The episode is the first that `rg.draw` gives for this key.
        greedy: Whether to take the policy's mode.
        steps: The most steps to draw.
        **options: For the renderer, such as MuJoCo's `height`, `width` and `camera`.

    Returns:
        A film with `.frames` and `.save("episode.gif")`, which a notebook plays.

    >>> import jax, numpy as np, regrew as rg
    >>> def grey(time):
    ...     return np.full((8, 8, 3), 80 * time, np.uint8)
    >>> env = rg.Env(lambda key: (0, 0), lambda t, a, key: (t + 1, t, 1, False), rg.spaces.Discrete(2), 3, render=grey)
    >>> problem = rg.episodes(env)
    >>> rg.render(problem, problem.init(jax.random.key(0)), jax.random.key(1)).frames[:, 0, 0, 0].tolist()
    [0, 80, 160, 240]
    """
    runner, params = episodes_in(problem, "render").runner, as_params(params)
    runner = dataclasses.replace(runner, env=runner.env.for_rendering(), greedy=greedy)
    keys, length = jax.random.fold_in(checks.key(key), 0)[None], runner.blocks[1]

    def advance(cursor: Cursor) -> tuple[Cursor, jax.Array]:
        block, row = divmod(cursor.time[0], length)
        draws = jax.tree.map(lambda leaf: leaf[row], runner.draws(params, cursor, keys, block, length))
        cursor, step = runner.advance(params, cursor, *draws)
        return cursor, step.reward[0]

    cursor, total = programs.call(lambda: runner.begin(params, keys)[0]), 0.0
    snapshots, steps = [runner.env.snapshot(cursor.state)], checks.count("steps", steps)
    with host.catching() as errors:
        compiled = programs.compiled(advance, cursor)
        while cursor.alive[0] and len(snapshots) <= steps:
            cursor, reward = compiled(cursor)
            total += float(reward)
            if errors:
                raise errors[0]
            snapshots.append(runner.env.snapshot(cursor.state))
    frames, fps = runner.env.frames(snapshots, **options)
    return Film(np.stack(frames), fps, total)
