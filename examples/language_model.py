"""Teach a language model to give a sum and stop, against a checker in plain Python."""

import jax

import regrew as rg

pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b} for a, b in pairs]
held_out, training = rows[::7], [row for row in rows if row not in rows[::7]]


def ends_with_total(completions, total, **_):
    return [chat[0]["content"].rstrip(".").endswith(f" {n}") for chat, n in zip(completions, total, strict=True)]


model = rg.lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
problem = rg.lm.problem(model, training, ends_with_total, length=24, kl=0.02)

if __name__ == "__main__":
    start, key, trial = jax.random.split(jax.random.key(0), 3)
    run = rg.train(rg.auto(problem, batch_size=2), problem.init(start), key, steps=15)
    print(problem.evaluate(run.params, held_out, trial)["score"], problem.generate(run.params, held_out[:3], trial))
    problem.export(run.params, "tuned")
