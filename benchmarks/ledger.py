"""Results kept in a file as they come, so that a long study can be stopped and started. Delete it to measure anew."""

import json
import pathlib


def add_arguments(parser):
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check that the script runs")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path(__file__).parent / "results")


def kept(path, case, measure):
    """Returns the result for `case` from the file, or else `measure()`, which it adds. Both must suit JSON."""
    case = json.loads(json.dumps(case))
    for known, result in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        if known == case:
            return result
    line = json.dumps([case, measure()], default=float)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(line, file=file)
    return json.loads(line)[1]
