"""Estimate a noisy oscillator's frequency, damping and noise levels by maximum likelihood.

The likelihood comes from a Kalman filter. It builds matrices from lists, fills arrays entry by
entry and calls SciPy, all as it would without tapelib.

Usage: python examples/kalman_filter.py
"""

import numpy as np
from scipy import linalg, stats
from scipy.optimize import minimize

import tapelib as tl

NAMES = ["frequency", "damping", "forcing", "sensor noise"]
TRUTH = [2.0, 0.15, 0.8, 0.2]
DT = 0.25


def discretise(frequency, damping, forcing):
    """The transition matrix and the noise covariance of one step, by Van Loan's method."""
    drift = np.array([[0.0, 1.0], [-(frequency**2), -2 * damping * frequency]])
    joint = np.zeros((4, 4))
    joint[:2, :2] = -drift
    joint[2:, 2:] = drift.T
    joint[1, 3] = forcing**2
    flow = linalg.expm(DT * joint)
    transition = flow[2:, 2:].T
    return transition, transition @ flow[:2, 2:]


def negative_log_likelihood(parameters, readings):
    *dynamics, sensor_noise = parameters
    transition, process_noise = discretise(*dynamics)
    mean, covariance = np.zeros(2), np.eye(2)
    predictions, variances = np.empty(len(readings)), np.empty(len(readings))
    for t, reading in enumerate(readings):
        predictions[t] = mean[0]
        variances[t] = covariance[0, 0] + sensor_noise**2
        gain = covariance[:, 0] / variances[t]
        mean += gain * (reading - mean[0])
        covariance -= np.outer(gain, covariance[0])
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + process_noise
    return -np.sum(stats.norm.logpdf(readings, predictions, np.sqrt(variances)))


def simulate(count):
    random = np.random.default_rng(0)
    transition, process_noise = discretise(*TRUTH[:3])
    state, positions = np.zeros(2), []
    for _ in range(count):
        state = random.multivariate_normal(transition @ state, process_noise)
        positions.append(state[0])
    return positions + TRUTH[3] * random.normal(size=count)


def fit(readings):
    @tl.function
    @tl.value_and_grad
    def objective(logs):
        return negative_log_likelihood(np.exp(logs), readings)

    start = np.log([1.5, 0.3, 0.5, 0.3])
    estimates = np.exp(minimize(objective, start, jac=True, method="L-BFGS-B").x)
    information = tl.hessian(negative_log_likelihood)(estimates, readings)
    return estimates, np.sqrt(np.diag(np.linalg.inv(information)))


def main():
    for name, truth, estimate, error in zip(NAMES, TRUTH, *fit(simulate(300)), strict=True):
        print(f"{name:<13}{estimate:6.3f} ± {error:.3f}   (true {truth})")


if __name__ == "__main__":
    main()
