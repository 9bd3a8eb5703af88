"""Runs every benchmark, one after another, and passes its arguments (such as --smoke) on."""

import pathlib
import subprocess
import sys

SCRIPTS = (
    "gradient",
    "agents",
    "gymnasium_agents",
    "simulators",
    "real_tasks",
    "playground",
    "regularized",
    "loop",
    "data",
    "prox",
    "variance",
    "constraints",
    "mdp",
    "performative",
    "unknown_shift",
    "logs",
    "bbob",
    "searches",
    "formulas",
    "feynman",
    "language_models",
    "interfaces",
    "release",
)

if __name__ == "__main__":
    folder = pathlib.Path(__file__).parent
    failed = [name for name in SCRIPTS if subprocess.call([sys.executable, folder / f"{name}.py", *sys.argv[1:]])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
