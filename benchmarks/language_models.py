"""Fine-tuning SmolLM2-135M-Instruct, beside TRL's GRPO.

Each measurement is a process of its own, and is saved as it ends, so a run that is stopped goes on where it was. Delete
language_models.jsonl from the results to measure anew. TRL_PYTHON names the Python that has `trl` and `peft`. Keep
PyTorch out of this one: `transformers` would import it, which would count toward regrew's time and memory.
"""

import json
import math
import os
import pathlib
import subprocess
import sys
import time

import harness
import language_models_tasks as tasks

SAVED, SMOKE = harness.ARGUMENTS.out / "language_models.jsonl", harness.ARGUMENTS.smoke
PYTHONS = {"regrew": sys.executable, "trl": os.environ.get("TRL_PYTHON", sys.executable)}
PRECISIONS = [("float32", False), ("bfloat16", False), ("bfloat16", True)]  # the weights', and whether to autocast
RATES, SHARES = (3e-3, 1e-2, 1e-3), (0.001, 0.003, 0.0002)
HELD_OUT = harness.sized(smoke=1, cpu=tasks.HELD_OUT)


def measured(side, job, patience=None, **settings):
    """Returns a job's result. One that outlasts `patience` seconds is stopped, and counts as endless."""
    request = {"job": job} | settings
    for line in SAVED.read_text().splitlines() if SAVED.exists() and not SMOKE else ():
        if (saved := json.loads(line))["side"] == side and saved["request"] == request:
            return saved["result"]
    print(side, request, flush=True)
    script = pathlib.Path(__file__).with_name(f"language_models_{side}.py")
    began = time.perf_counter()
    try:
        output = subprocess.check_output([PYTHONS[side], script, json.dumps(request)], text=True, timeout=patience)
        result = json.loads(output.splitlines()[-1]) | {"process": time.perf_counter() - began}
    except subprocess.TimeoutExpired:
        result = dict.fromkeys(("seconds", "GiB", "process"), math.inf)
    print("   ", result, flush=True)
    if not SMOKE:
        with SAVED.open("a") as file:
            print(json.dumps({"side": side, "request": request, "result": result}), file=file)
    return result


def peer_steps(size, choices):
    """Returns TRL's results at these settings, the fastest first. One that takes twice the best's time is stopped."""
    found = []
    for settings in choices:
        patience = min((2 * result["process"] for result in found), default=None)
        found.append(measured("trl", "step", patience, **size, **settings) | {"settings": settings})
    return sorted(found, key=lambda result: result["seconds"])


def short_peer_steps():
    """Tries each precision, and then the best with smaller backward passes, and with TRL's default of recomputing."""
    size = harness.sized(smoke={"prompt": 2, "length": 2, "steps": 2}, cpu={"prompt": 32, "length": 32, "steps": 3})
    choices = [{"dtype": dtype, "autocast": cast, "part": 16, "recompute": False} for dtype, cast in PRECISIONS]
    if SMOKE:
        return size, peer_steps(size, choices[:1])
    best = peer_steps(size, choices)[0]["settings"]
    return size, peer_steps(size, [*choices, best | {"part": 4}, best | {"recompute": True}])


def compared(size, theirs):
    for method in harness.sized(smoke=["score_function"], cpu=["score_function", "auto"]):
        ours, least = measured("regrew", "step", **size, method=method), min(result["GiB"] for result in theirs)
        work = f"a step of {method}, {size['prompt']} + {size['length']} tokens"
        details = {"GiB": ours["GiB"], "peer GiB": theirs[0]["GiB"], "least peer GiB": least}
        details |= {"first step": ours["first step"], "peer settings": theirs[0]["settings"]}
        yield harness.row(work, "TRL", ours["seconds"], theirs[0]["seconds"], **details)


def short_step():
    yield from compared(*short_peer_steps())


def long_step():
    """A backward pass of all 16 answers, with nothing recomputed, is left out: it takes over ten gigabytes."""
    size, theirs = short_peer_steps()
    size = harness.sized(smoke=size, cpu={"prompt": 256, "length": 128, "steps": 2})
    choices = [theirs[0]["settings"] | {"part": part, "recompute": False} for part in (4, 1)]
    yield from compared(size, peer_steps(size, choices))


def scores():
    """Seconds to a held-out score, with loading and compilation. TRL's rate is tuned for each task, on seed 0."""
    settings, limits = short_peer_steps()[1][0]["settings"], {"steps": harness.sized(smoke=1, cpu=60)}
    limits["held_out"] = HELD_OUT
    for seed in range(harness.sized(smoke=1, cpu=3)):
        for task in harness.sized(smoke=["sum"], cpu=tasks.TASKS):
            ours = measured("regrew", "reach", task=task, seed=seed, seconds=3600, **limits)
            best, allowed = None, 3600
            for rate in RATES[: harness.sized(smoke=1, cpu=3)]:
                options = {"task": task, "rate": rate, "seconds": allowed, **limits, **settings}
                found = measured("trl", "reach", seed=0, **options)
                rank = found["seconds"] if found["reached"] else math.inf, -found["score"]
                if best is None or rank < best[0]:
                    best, allowed = (rank, options, found), round(min(rank[0], allowed))
            theirs = measured("trl", "reach", seed=seed, **best[1] | {"seconds": 3600}) if seed else best[2]
            details = {name: ours[name] for name in ("reached", "steps", "score", "kl")}
            details |= {f"peer {name}": theirs[name] for name in details} | {"peer rate": best[1]["rate"]}
            yield harness.row(f"{task}, seed {seed}", "TRL", ours["seconds"], theirs["seconds"], **details)


def sparse():
    """The share of the weights that change under l1, and the share of the held-out gain that is kept."""
    options = {"task": "sum", "steps": harness.sized(smoke=1, cpu=20), "held_out": HELD_OUT, "seed": 0}
    dense = measured("regrew", "sparse", share=0, **options)
    for share in SHARES[: harness.sized(smoke=1, cpu=3)]:
        found = measured("regrew", "sparse", share=share, **options)
        gain = (found["score"] - found["before"]) / (dense["score"] - dense["before"] or math.nan)
        details = {"gain kept": gain} | {name: found[name] for name in ("before", "score", "kl", "MB", "GiB")}
        details |= {"peer score": dense["score"], "peer kl": dense["kl"]}
        yield harness.row(
            f"l1({found['strength']:.2g})", "no l1", found["changed"], dense["changed"], "share changed", **details
        )


if __name__ == "__main__":
    harness.run(short_step, long_step, scores, sparse)
