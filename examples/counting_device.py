"""A custom device that counts the ops of a gradient, and the bytes that they produce.

Usage: python examples/counting_device.py
"""

import collections

import numpy as np

import tapelib as tl
from tapelib import runtime


class Counting(runtime.CustomDevice):
    def __init__(self):
        self.calls, self.bytes = collections.Counter(), collections.Counter()

    def execute(self, operation, inputs):
        results = operation(*inputs)
        self.calls[operation.op_type] += 1
        self.bytes[operation.op_type] += sum(result.nbytes for result in results)
        return results


def loss(weights, x):
    for layer in weights:
        x = np.tanh(x @ layer)
    return np.sum(x**2)


def main():
    random, device = np.random.default_rng(0), Counting()
    weights, x = list(random.normal(size=(3, 20, 20))), random.normal(size=(50, 20))
    with runtime.Context(), tl.device(runtime.register_device(device, "COUNT:0")):
        tl.grad(loss)(weights, x)
    for name, size in device.bytes.most_common():
        print(f"{name:24}{device.calls[name]:3} calls{size:8} bytes")


if __name__ == "__main__":
    main()
