"""Whole Jacobians, Hessians and per-example gradients, beside torch.func and autograd's loops.

Usage: python benchmarks/jacobians.py [--rounds N] [workload ...]
"""

import argparse
from functools import partial

import autograd
import autograd.numpy
import numpy as np
import torch
from timing import check_equal, race
from torch.func import grad, jacfwd, jacrev, vmap

import tapelib as tl


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape) / np.sqrt(shape[-1])


def jobs_for(make, x, ours, theirs, torch_transforms):
    """PyTorch gets each way that it has of doing the job, and its fastest counts."""
    torch_f, torch_x = make(torch, torch.tensor), torch.tensor(x)
    return {
        "tapelib": partial(ours(make(np, tl.constant)), x),
        "autograd": partial(theirs(make(autograd.numpy, lambda a: a)), x),
        **{f"torch {n}": partial(t(torch_f), torch_x) for n, t in enumerate(torch_transforms)},
    }


def jacobian_of(make):
    return jobs_for(make, random(200) * 10, tl.jacobian, autograd.jacobian, [jacrev, jacfwd])


def hessian_of(make):
    ways = [torch.func.hessian, lambda f: jacrev(jacrev(f))]
    return jobs_for(make, random(100) * 10, tl.hessian, autograd.hessian, ways)


def jacobian_of_rates():
    """A network of 200 rate neurons, with a dense coupling."""

    def make(xp, constant):
        coupling = constant(random(200, 200))
        return lambda x: -x + xp.tanh(coupling @ x) * xp.cos(x)

    return jacobian_of(make)


def jacobian_of_stencil():
    """Reaction and diffusion on a ring of 200 cells."""

    def make(xp, constant):
        return lambda u: xp.roll(u, 1) - 2 * u + xp.roll(u, -1) + u * (1 - u) * xp.exp(-u)

    return jacobian_of(make)


def hessian_of_rosenbrock():
    def make(xp, constant):
        return lambda x: xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return hessian_of(make)


def hessian_of_logistic():
    """A logistic regression on 300 points."""

    def make(xp, constant):
        signed_data = constant(random(300, 100))
        return lambda w: xp.sum(xp.log1p(xp.exp(-(signed_data @ w)))) + 0.5 * xp.sum(w * w)

    return hessian_of(make)


def per_example_gradients():
    """A 16-32-4 network, and 128 examples."""
    params = (random(32, 16), random(32), random(4, 32), random(4))
    xs, ys = random(128, 16), random(128, 4)

    def loss(xp, params, x, y):
        w1, b1, w2, b2 = params
        return xp.sum((w2 @ xp.tanh(w1 @ x + b1) + b2 - y) ** 2)

    one = autograd.grad(partial(loss, autograd.numpy))
    tensors = tuple(map(torch.tensor, params)), torch.tensor(xs), torch.tensor(ys)

    def in_a_loop():
        gradients = [one(params, x, y) for x, y in zip(xs, ys, strict=True)]
        return [np.stack(column) for column in zip(*gradients, strict=True)]

    return {
        "tapelib": partial(tl.vmap(tl.grad(partial(loss, np)), (None, 0, 0)), params, xs, ys),
        "autograd": in_a_loop,
        "torch": partial(vmap(grad(partial(loss, torch)), (None, 0, 0)), *tensors),
    }


WORKLOADS = [
    jacobian_of_rates,
    jacobian_of_stencil,
    hessian_of_rosenbrock,
    hessian_of_logistic,
    per_example_gradients,
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to run; all by default")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    print("\n| Workload | tapelib, ms | against torch.func | against autograd |\n|---|--:|--:|--:|")
    for workload in WORKLOADS:
        if options.names and workload.__name__ not in options.names:
            continue
        jobs = workload()
        results = {name: job() for name, job in jobs.items()}
        check_equal({n: r if isinstance(r, (list, tuple)) else [r] for n, r in results.items()})
        times = race(jobs, options.rounds)
        ours = times.pop("tapelib")
        ratios = {name: np.median(np.divide(found, ours)) for name, found in times.items()}
        loop, best = ratios.pop("autograd"), min(ratios.values())
        print(f"| {workload.__name__} | {1000 * np.median(ours):.2f} | {best:.2f}× | {loop:.1f}× |")


if __name__ == "__main__":
    main()
