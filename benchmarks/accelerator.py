"""The benchmarks that matter on a GPU, in under ten minutes. It writes their tables to results/accelerator.md.

Each part has its share of the time. One that fails or takes longer is named in the table's place.
"""

import argparse
import pathlib
import subprocess
import sys

import ledger

PARTS = {  # with their seconds
    ("gradient", "gradient"): 300,
    ("loop", "overhead"): 70,
    ("data", "steps"): 110,
    ("prox", "simplex"): 50,
    ("prox", "adam"): 60,
}


def section(script, part, seconds, arguments):
    command = [sys.executable, pathlib.Path(__file__).with_name(f"{script}.py"), part, "--out", arguments.out]
    try:
        output = subprocess.check_output(command + ["--smoke"] * arguments.smoke, text=True, timeout=seconds)
    except subprocess.SubprocessError as error:
        return f"## {script}.py {part}\n\nNo figures: {error}\n"
    table = (arguments.out / f"{script}-{part}.md").read_text(encoding="utf-8")
    return f"## {script}.py {part}\n\n{output.splitlines()[0]}\n\n{table}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    ledger.add_arguments(parser)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    report = "\n".join(section(*part, seconds, arguments) for part, seconds in PARTS.items())
    (arguments.out / "accelerator.md").write_text(report, encoding="utf-8")
    print(report)
    sys.exit("No figures" in report)
