"""The benchmarks that matter on a GPU, in under ten minutes. It writes their tables to results/accelerator.md.

The parts compile side by side, and are timed one at a time. One that fails or is late is named in the report.
"""

import argparse
import concurrent.futures
import os
import pathlib
import subprocess
import sys

import ledger

PARTS = "gradient gradient", "agents sweep", "loop overhead", "data steps", "prox simplex", "prox adam"
SECONDS = 580


def section(script, part, arguments):
    command = [sys.executable, pathlib.Path(__file__).with_name(f"{script}.py"), part, "--out", arguments.out]
    try:
        output = subprocess.check_output(command + ["--smoke"] * arguments.smoke, text=True, timeout=SECONDS)
    except subprocess.SubprocessError as error:
        return f"## {script}.py {part}\n\nNo figures: {error}\n"
    table = (arguments.out / f"{script}-{part}.md").read_text(encoding="utf-8")
    return f"## {script}.py {part}\n\n{output.splitlines()[0]}\n\n{table}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    ledger.add_arguments(parser)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # they share the card
    with concurrent.futures.ThreadPoolExecutor(len(PARTS)) as pool:
        report = "\n".join(pool.map(lambda part: section(*part.split(), arguments), PARTS))
    (arguments.out / "accelerator.md").write_text(report, encoding="utf-8")
    print(report)
    sys.exit("No figures" in report)
