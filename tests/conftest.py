import itertools
import os
import pathlib

# Set before JAX starts: four devices for the sharding tests, and less time spent compiling small programs.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU

import hypothesis
import jax
import pytest
from hypothesis.internal.conjecture import providers

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the numbers that it finds in imported source, so any edit would change the examples.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Linux allows a process 65,530 memory maps, and JAX keeps some for each program that a test has compiled."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


# CI has time for every second case of a slow test that has several, and `-m thorough` runs the others.
IN_FULL = {"test_examples.py", "test_manual.py", "test_no_stale_results.py", "test_stored.py", "test_transformers.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = [item for item in items if item.get_closest_marker("slow") and not item.get_closest_marker("thorough")]
    for (path, _), group in itertools.groupby(slow, lambda item: (item.path, item.name.partition("[")[0])):
        if len(cases := list(group)) > 2 and path.name not in IN_FULL:
            for item in cases[1::2]:
                item.add_marker("thorough")
