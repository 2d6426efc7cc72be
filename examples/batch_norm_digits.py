"""Train a small network on handwritten digits, on several devices, with synchronised batch norm.

Each device has a shard of the images. `all_reduce` gives all of them the mean and variance of the
whole batch, so the gradient is the one that a single device would compute.

The data is the UCI set "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
1998), as scikit-learn bundles it.

Usage: python examples/batch_norm_digits.py [number of devices]
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import tapelib as tl
from tapelib import runtime

HIDDEN, STEPS, RATE, TRAINING_ROWS = 32, 60, 1.0, 1201


def batch_norm(h):
    rows, total = runtime.all_reduce((len(h), np.sum(h, axis=0)))
    centred = h - total / rows
    variance = runtime.all_reduce(np.sum(centred**2, axis=0)) / rows
    return centred / np.sqrt(variance + 1e-5)


def scores(params, images):
    hidden = batch_norm(images @ params["first"]) * params["scale"] + params["shift"]
    return np.maximum(hidden, 0) @ params["last"]


def cross_entropy(params, images, labels):
    """Summed over the images, so that the shards' shares add up."""
    z = scores(params, images)
    z = z - np.max(z, axis=1, keepdims=True)
    return np.sum(np.log(np.sum(np.exp(z), axis=1)) - z[np.arange(len(z)), labels])


def first_params():
    random = np.random.default_rng(0)
    return {
        "first": random.normal(size=(64, HIDDEN)) / 8,
        "scale": np.ones(HIDDEN),
        "shift": np.zeros(HIDDEN),
        "last": random.normal(size=(HIDDEN, 10)) / 8,
    }


def main(devices="2"):
    images, labels = load_digits(return_X_y=True)
    training, held_out = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
    params = first_params()
    with runtime.Context(cpu_devices=int(devices)) as context:
        step = tl.value_and_grad(runtime.data_parallel(cross_entropy, context.devices()))
        for number in range(STEPS + 1):
            loss, gradient = step(params, images[training], labels[training])
            params = {k: params[k] - RATE * gradient[k] / TRAINING_ROWS for k in params}
            if number % 20 == 0:
                print(f"step {number:2}: loss {loss / TRAINING_ROWS:.4f}")

    guesses = np.argmax(scores(params, images[held_out]), axis=1)
    print(f"accuracy on {len(guesses)} held-out images: {np.mean(guesses == labels[held_out]):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
