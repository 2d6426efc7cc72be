"""Fit a Poisson regression to data that is sharded over a Dask cluster.

The data is simulated on the workers and stays there. Each step of the optimiser sends out five
parameters, and gets back a value and a gradient from each worker.

Usage: python examples/cluster_fit.py [address of a scheduler]

Without an address it starts two workers on this machine.
"""

import sys

import dask.array as da
import numpy as np
from distributed import Client
from scipy.optimize import minimize

import tapelib as tl
from tapelib import runtime

TRUTH = np.array([0.5, -0.3, 0.2, 0.0, 0.4])


def simulated(rows):
    def draw_counts(rates, block_id):
        return np.random.default_rng(block_id).poisson(rates)

    x = da.random.default_rng(0).normal(size=(rows, len(TRUTH)), chunks=(rows // 8, -1))
    return x, np.exp(x @ TRUTH).map_blocks(draw_counts, dtype=int)


# Traced, it is one task for each worker, whatever the number of ops.
@tl.function
def negative_log_likelihood(w, x, counts):
    log_rates = x @ w
    return np.sum(np.exp(log_rates) - counts * log_rates)


def client_for(address):
    if address:
        return Client(address)
    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def main(address=None, rows=2_000_000):
    with client_for(address) as client, runtime.Context():
        devices, data = runtime.connect(client), simulated(rows)
        total = runtime.data_parallel(negative_log_likelihood, devices)
        objective = tl.value_and_grad(lambda w: total(w, *data) / rows)
        fit = minimize(objective, np.zeros(len(TRUTH)), jac=True, method="L-BFGS-B")
        errors = np.sqrt(np.diag(np.linalg.inv(tl.hessian(total)(fit.x, *data))))
    for estimate, error, truth in zip(fit.x, errors, TRUTH, strict=True):
        print(f"{estimate:7.4f} ± {error:.4f}   true value {truth:4.1f}")
    print(f"{fit.nfev} gradients of {rows:,} rows on {len(devices)} workers")


if __name__ == "__main__":
    main(*sys.argv[1:2])
