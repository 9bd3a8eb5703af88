"""The prompts and checkers that both sides of language_models.py use. It imports neither JAX nor PyTorch."""

import itertools
import json
import os
import random
import re
import resource
import sys
import time

MODEL = os.environ.get("SMOLLM2_FOLDER", "HuggingFaceTB/SmolLM2-135M-Instruct")  # a copy, for a machine with no network
PROMPTS, ANSWERS, RANK, LENGTH, KL = 2, 8, 8, 32, 0.04
HELD_OUT, HELD_OUT_ANSWERS = 16, 4
NEAR = 0.15  # the held-out prompts are tried only after a training batch that is this near the target
END = 2  # the model's end token

_THINGS = """river forest bridge castle garden market island desert library kitchen mountain harbor village museum
farm school station factory beach valley cave tower park lake storm train ship clock piano candle horse whale
bakery stadium glacier orchard"""


def right_sum_and_stop(completions, completion_ids, total, **_):
    """1 if the answer ends, and its last number is the sum."""
    numbers = [re.findall(r"\d+", answer[0]["content"])[-1:] for answer in completions]
    return [float(n == [str(t)] and ids[-1] == END) for n, t, ids in zip(numbers, total, completion_ids, strict=True)]


def ten_words(completions, **_):
    """Falls from 1 by a tenth for each word more or fewer than ten."""
    return [max(1 - abs(len(answer[0]["content"].split()) - 10) / 10, 0) for answer in completions]


def no_articles(completions, thing, **_):
    """1 if the answer has twelve words or more, names its subject, and never says "the"."""
    words = [re.findall(r"[a-z]+", answer[0]["content"].lower()) for answer in completions]
    return [float(len(w) >= 12 and "the" not in w and t in " ".join(w)) for w, t in zip(words, thing, strict=True)]


def _chat(text):
    return [{"role": "user", "content": text}]


_SUMS = [{"prompt": _chat(f"What is {a} + {b}?"), "total": a + b} for a, b in itertools.product(range(1, 10), repeat=2)]
_SUBJECTS = [{"prompt": _chat(f"Describe a {thing}."), "thing": thing} for thing in _THINGS.split()]
TASKS = {"sum": (_SUMS, right_sum_and_stop, 0.8), "words": (_SUBJECTS, ten_words, 0.7)}
TASKS["articles"] = (_SUBJECTS, no_articles, 0.8)


def task(name, held_out=HELD_OUT):
    """Returns the training rows, the held-out rows, the checker and the held-out score to reach."""
    rows, checker, target = TASKS[name]
    rows = random.Random(0).sample(rows, len(rows))
    return rows[HELD_OUT:], rows[:held_out], checker, target


def filler(tokens):
    """Returns prompts of exactly so many tokens."""
    return [{"prompt": word * tokens} for word in (" a", " the", " of", " and") * 4]


def noise(completion_ids, **_):
    """A score on which answers never tie, so that none is skipped."""
    return [sum(ids) % 997 / 997 for ids in completion_ids]


class Race:
    """The clock of a run to a held-out score. It starts before the model loads, and stands still during a trial."""

    def __init__(self, target, steps, seconds):
        self.target, self.steps, self.seconds = target, steps, seconds
        self.start, self.tried, self.result = time.perf_counter(), -1, {}

    def now(self):
        return time.perf_counter() - self.start

    def is_over(self, step, seconds, score, trial):
        """Takes a step's number, time and training score. `trial()` gives the held-out score and KL after it."""
        last = step == self.steps or seconds > self.seconds
        if not last and (score < self.target - NEAR or step == self.tried + 1):
            return False
        began, found = time.perf_counter(), trial()
        self.start, self.tried = self.start + time.perf_counter() - began, step
        self.result = found | {"steps": step, "seconds": seconds, "reached": found["score"] >= self.target}
        print(self.result, flush=True)
        return last or self.result["reached"]


def serve(device_peak, *jobs):
    """Runs the job that the command line names, and prints its result and its peak memory: a GPU's, if it has one."""
    settings = json.loads(sys.argv[1])
    result = {job.__name__: job for job in jobs}[settings.pop("job")](**settings)
    peak = device_peak() or 2**10 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("\n" + json.dumps(result | {"GiB": peak / 2**30}))
