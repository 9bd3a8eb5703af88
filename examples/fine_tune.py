"""Fine-tune a sequence model against a Python checker, with a KL penalty to the model it started as."""

import flax.linen as nn
import jax
import numpy as np
import optax

import regrew as rg

VOCABULARY, LENGTH, END, BETA = 4, 3, 0, 0.5
prompts = np.array([[1], [2], [3]])
model = nn.Sequential([nn.Embed(VOCABULARY, 16), nn.RNN(nn.GRUCell(32)), nn.Dense(VOCABULARY)])
reference = model.init(jax.random.key(0), prompts[0])


def answers(params, prompt):
    return rg.distributions.Sequences(lambda tokens: model.apply(params, tokens), prompt, LENGTH, END)


def checker(tokens, prompts):
    """Plain Python, given the whole batch: do the tokens add up to twice the prompt?"""
    return [sum(answer) == 2 * prompt[0] for answer, prompt in zip(tokens, prompts, strict=True)]


def penalty(params, tokens, prompt):
    return -BETA * (answers(params, prompt).log_prob(tokens) - answers(reference, prompt).log_prob(tokens))


problem = rg.conditional(
    prompts,
    sample=lambda params, key, prompt: answers(params, prompt).sample(key),
    log_prob=lambda params, tokens, prompt: answers(params, prompt).log_prob(tokens),
    reward=penalty,
    score=rg.host(checker),
    samples_per_input=32,
)
method = optax.chain(rg.score_function(problem, 3), optax.adam(optax.cosine_decay_schedule(0.01, 1500)))

if __name__ == "__main__":
    print(rg.train(method, reference, jax.random.key(1), steps=1500))
