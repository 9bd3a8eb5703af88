"""Sparse logistic regression with PAGE, on the Wisconsin breast-cancer data (Wolberg, Street and Mangasarian)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import regrew as rg


def loss(params, row):
    features, label = row
    return optax.sigmoid_binary_cross_entropy(features @ params["weights"] + params["bias"], label)


def method(features, labels, strength, rate, small_batch_size=None):
    estimator = rg.page(rg.finite_sum(loss, (features, labels)), len(labels), small_batch_size)
    return optax.chain(estimator, rg.proximal(rg.prox.l1(strength).on("weights"), rate))


def start(features):
    return {"weights": jnp.zeros(features.shape[1]), "bias": 0.0}


features, labels = load_breast_cancer(return_X_y=True)
features = (features - features.mean(0)) / features.std(0)

if __name__ == "__main__":
    run = rg.train(method(features, labels, 0.01, 0.5, 24), start(features), jax.random.key(0), steps=30_000)
    print(f"{np.count_nonzero(run.params['weights'])} of {features.shape[1]} features are used")
