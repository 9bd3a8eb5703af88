"""Learn a classifier from bandit feedback on the UCI handwritten digits (Alpaydin and Kaynak)."""

import jax
import numpy as np
from sklearn.datasets import load_digits

import regrew as rg

images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
images, labels = images[order] / 16, labels[order]

# The logging policy leans on ten labelled images. The log holds only its guesses, and whether they were right.
logging = rg.distributions.Categorical(images @ images[[np.argmax(labels == digit) for digit in range(10)]].T / 2)
guesses = logging.sample(jax.random.key(0))


def policy(weights, image):
    return rg.distributions.Categorical(image @ weights)


def log(rows):
    x = {"image": images[rows], "guess": guesses[rows]}
    log_prob = lambda weights, x: policy(weights, x["image"]).log_prob(x["guess"])  # noqa: E731
    return rg.logged(log_prob, x, logging.log_prob(guesses)[rows], guesses[rows] == labels[rows])


def learn(steps=500):
    method = rg.auto(log(slice(1200)), rg.prox.squared_l2(1e-3))
    return rg.train(method, np.zeros((64, 10)), jax.random.key(1), steps).params


if __name__ == "__main__":
    value = rg.evaluate(log(slice(1200, None)), learn(), jax.random.key(2), samples=597)
    print(
        f"accuracy {value.mean:.2f} ± {value.stderr:.2f} by held-out rows; the log's {np.mean(guesses == labels):.2f}"
    )
