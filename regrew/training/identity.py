"""Whether a folder's run is the one that is being asked for."""

import functools
import hashlib
import importlib.metadata
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrew.core import devices, host, settings
from regrew.core.arrays import digest
from regrew.core.closures import Closure, simplified_constants
from regrew.core.types import Metrics

OPENING = 2  # steps that stand for a method: the second draws where the first update led
_TOLERANCES = {"reward": 1e-3, "cost": 1e-3, "samples": 0.05, "env_steps": 0.05, "divergence": 0.05}


class Identity:
    """With the same libraries, a method is its traced program. An upgrade changes that, so it is also known by what
    an upgrade leaves alone: its settings, its data, the numbers in the user's code, and what its first steps give.

    Python that the method calls is no part of it, so that a score can be mended.
    """

    def __init__(self, step: Closure, calls: settings.Calls, given: dict[str, str]) -> None:
        arrays = [array for array in (*step.constants, *step.trace.embedded) if not host.is_ticket(array)]
        digests = list(map(digest, arrays))
        self.given, self.calls_host = given, step.trace.calls_host
        self.method = {
            "program": hashlib.sha256("".join([step.trace.digest(), *digests]).encode()).hexdigest(),
            "environment": _environment(),
            "settings": settings.described(calls),
            "data": sorted(set(digests)),
            "numbers": sorted(step.trace.users_numbers()),
        }
        self.details = {"identity": given, "method": self.method}
        self.name = hashlib.sha256(
            json.dumps([given, self.method["data"], self.method["settings"]]).encode()
        ).hexdigest()

    def difference(self, details: dict[str, Any], opens_alike: Callable[[], bool]) -> str | None:
        """Returns how a save's run differs from this one, or None if it is this one."""
        if "identity" not in details:
            return "it has parameters alone"
        if other := [name for name, mine in self.given.items() if details["identity"].get(name, mine) != mine]:
            return f"its {' and '.join(other)} differ"
        if (saved := details.get("method")) is not None:  # format 1 has only its first steps to go by
            mine = self.method
            if saved["program"] == mine["program"]:
                return None
            changes = [
                f"{name} was {old[:40]} and is {new[:40]}"
                for name, old in saved["settings"].items()
                if (new := mine["settings"].get(name, old)) != old
            ]
            changes += [f"the {name}" for name in ("data", "numbers") if saved[name] != mine[name]]
            if changes or saved["environment"] == mine["environment"]:
                return f"its method or its settings differ ({', '.join(changes[:3]) or 'the code'})"
            if self.calls_host:  # which may be noisy, so its first steps need not repeat
                return None
        return None if opens_alike() else "its method or its settings differ (its first steps do)"


def open_alike(saved: Metrics, again: Metrics) -> bool:
    """Says whether two histories of a run's first steps agree, but for what another compiler rounds otherwise."""
    # Whether the steered PAGE keeps its first correction is a matter of tuning, which differs between releases.
    rows = OPENING if np.array_equal(saved.get("refreshed", 0), again.get("refreshed", 0)) else 1
    return all(
        np.allclose(saved[name][:rows], again[name][:rows], _TOLERANCES[name], 1e-6, equal_nan=True)
        for name in saved.keys() & again.keys() & _TOLERANCES.keys()
    )


def _environment() -> list[Any]:
    """Returns what a traced program depends on, besides the user's code."""
    libraries = map(importlib.metadata.version, ("jax", "jaxlib", "optax", "flax"))
    machine = jax.default_backend(), jax.device_count(), devices.available_memory()
    return [_own_source(), *libraries, *machine, simplified_constants()]


@functools.cache
def _own_source() -> str:
    """Two clones of regrew can differ under one version number."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, files))).hexdigest()
