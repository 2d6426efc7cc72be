"""Whole problems, of the kinds that GradBench collects and three in complex numbers.

A problem takes `lib`, which has a library's array namespace, transforms and forms of loop, and its
sizes. It returns the function to compile and the NumPy arrays to call it with. tapelib's `lib` is
stock NumPy and SciPy, with Python's own loops and writes. JAX's has `scan`, `while_loop` and `.at`.
"""

import numpy as np


def gaussian_mixture(lib, dimensions, components, points):
    """The log-posterior of a mixture whose precisions are given by their triangular factors."""
    xp, random = lib.xp, _random()
    rows, columns = np.tril_indices(dimensions, -1)

    def log_posterior(weights, means, factors, x):
        logs, below = factors[:, :dimensions], factors[:, dimensions:]
        lower = xp.zeros((components, dimensions, dimensions))
        lower = lib.put(lower, (slice(None), rows, columns), below)
        centred = x[:, None, :] - means
        whitened = xp.exp(logs) * centred + xp.einsum("kij,nkj->nki", lower, centred)
        each = weights + xp.sum(logs, 1) - 0.5 * xp.sum(whitened**2, 2)
        prior = 0.5 * (xp.sum(xp.exp(logs) ** 2) + xp.sum(below**2))
        return xp.sum(lib.logsumexp(each, axis=1)) - points * lib.logsumexp(weights) + prior

    arguments = (
        random.normal(size=components),
        random.uniform(size=(components, dimensions)),
        random.normal(size=(components, dimensions + len(rows))) / 4,
        random.normal(size=(points, dimensions)),
    )
    return lib.value_and_grad(log_posterior, (0, 1, 2)), arguments


def bundle_adjustment(lib, observations):
    """The Jacobian of each observation's error, by its camera, its point and its weight."""
    xp, random = lib.xp, _random()

    def rotated(turn, point):
        angle = xp.sqrt(xp.sum(turn**2))
        axis, cosine = turn / angle, xp.cos(angle)
        along = xp.dot(axis, point) * (1 - cosine)
        return point * cosine + xp.cross(axis, point) * xp.sin(angle) + axis * along

    def error(camera, point, weight, seen):
        local = rotated(camera[:3], point - camera[3:6])
        flat = local[:2] / local[2]
        radius = xp.sum(flat**2)
        distorted = flat * (1 + camera[9] * radius + camera[10] * radius**2)
        return weight * (distorted * camera[6] + camera[7:9] - seen)

    arguments = (
        random.normal(size=(observations, 11)),
        random.normal(size=(observations, 3)) + 10,
        random.uniform(size=observations),
        random.normal(size=(observations, 2)),
    )
    return lib.vmap(lib.jacobian(error, (0, 1, 2))), arguments


def lstm(lib, layers, steps, width=14):
    """Predicting the next character's bits, with diagonal weights."""
    xp, random = lib.xp, _random()

    def sigmoid(x):
        return 1 / (1 + xp.exp(-x))

    def loss(weights, biases, outer, text):
        def step(state, pair):
            hidden, cells, total = state
            x, new_hidden, new_cells = pair[0] * outer[0], [], []
            for weight, bias, h, cell in zip(weights, biases, hidden, cells, strict=True):
                forget, enter = sigmoid(x * weight[0] + bias[0]), sigmoid(h * weight[1] + bias[1])
                leave, change = sigmoid(x * weight[2] + bias[2]), xp.tanh(h * weight[3] + bias[3])
                new_cells.append(cell * forget + enter * change)
                x = leave * xp.tanh(new_cells[-1])
                new_hidden.append(x)
            guess = x * outer[1] + outer[2]
            logs = guess - xp.log(xp.sum(xp.exp(guess)) + 2)
            return new_hidden, new_cells, total + xp.sum(pair[1] * logs)

        start = [xp.zeros(width) for _ in range(layers)]
        pairs = xp.stack([text[:-1], text[1:]], 1)
        return -lib.loop(step, (start, start, 0.0), steps, pairs)[2] / (steps * width)

    arguments = (
        *random.uniform(size=(2, layers, 4, width)),
        random.uniform(size=(3, width)),
        random.integers(2, size=(steps + 1, width)).astype(float),
    )
    return lib.value_and_grad(loss, (0, 1, 2)), arguments


def k_means(lib, points, clusters, dimensions):
    """One step of Newton's method. The Hessian is diagonal, so one product with it gives it all."""
    xp, random = lib.xp, _random()

    def step(centres, x):
        def cost(centres):
            return xp.sum(xp.min(xp.sum((x[:, None] - centres) ** 2, 2), 1))

        slope, curvature = lib.jvp(lib.grad(cost), (centres,), (xp.ones(centres.shape),))
        return centres - slope / curvature

    x = random.normal(size=(points, dimensions))
    return step, (x[:clusters] + 0.01, x)


def log_sum_exp(lib, size):
    xp = lib.xp

    def total(x):
        largest = xp.max(x)
        return largest + xp.log(xp.sum(xp.exp(x - largest)))

    return lib.value_and_grad(total), (_random().uniform(size=size),)


def polynomial_fit(lib, points, degree):
    """Least squares for the sign function."""
    xp = lib.xp
    places = np.linspace(-1, 1, points)

    def misfit(coefficients, powers, wanted):
        return 0.5 * xp.sum((wanted - powers @ coefficients) ** 2)

    # The tiniest powers are dropped, since every library would only wait for the processor there.
    powers = np.vander(places, degree, increasing=True)
    powers[np.abs(powers) < 1e-100] = 0
    return lib.value_and_grad(misfit), (_random().uniform(size=degree), powers, np.sign(places))


def shifted_ode(lib, size, steps):
    """Runge-Kutta for a system in which each unknown drives the next."""
    xp, dt = lib.xp, 2 / steps

    def last(x):
        def rate(y):
            return xp.concatenate([x[:1], x[1:] * y[:-1]])

        def step(y, _):
            k1 = rate(y)
            k2 = rate(y + dt / 2 * k1)
            k3 = rate(y + dt / 2 * k2)
            k4 = rate(y + dt * k3)
            return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        return xp.sum(lib.loop(step, xp.ones(size), steps))

    return lib.value_and_grad(last), (_random().uniform(size=size),)


def saddle_point(lib, size):
    """A minimum over x of a maximum over y, by gradient descent through gradient ascent."""
    xp = lib.xp

    def payoff(x, y):
        return xp.sum(x**2 - y**2 + x * y + 0.1 * xp.sin(x + y))

    def descend(slope, start, steps):
        return lib.loop(lambda x, _: x - 0.1 * slope(x), start, steps)

    def best_reply(x, start):
        return descend(lib.grad(lambda y: -payoff(x, y)), start, 50)

    def solve(start):
        x = descend(lib.grad(lambda x: payoff(x, best_reply(x, start))), start, 50)
        return x, best_reply(x, start)

    return solve, (_random().normal(size=size),)


def phase_retrieval(lib, side, masks):
    """An image from the sizes of its masked Fourier transforms."""
    xp, random = lib.xp, _random()

    def misfit(amplitude, phase, patterns, measured):
        waves = xp.fft.fft2(patterns * (amplitude * xp.exp(1j * phase)), norm="ortho")
        return xp.mean((xp.abs(waves) ** 2 - measured) ** 2)

    arguments = (
        *random.uniform(size=(2, side, side)),
        np.exp(2j * np.pi * random.uniform(size=(masks, side, side))),
        random.uniform(size=(masks, side, side)),
    )
    return lib.value_and_grad(misfit, (0, 1)), arguments


def quantum_control(lib, levels, steps):
    """How far a sequence of pulses is from a wanted gate."""
    xp, random = lib.xp, _random()
    parts = random.normal(size=(2, 4, levels, levels)) / levels**0.5
    matrices = parts[0] + 1j * parts[1]
    drift, first, second, _ = matrices + matrices.conj().transpose(0, 2, 1)
    wanted = np.linalg.qr(matrices[3]).Q

    def infidelity(pulses):
        def step(gate, pulse):
            return lib.expm(-0.1j * (drift + pulse[0] * first + pulse[1] * second)) @ gate

        gate = lib.loop(step, xp.eye(levels, dtype=complex), steps, pulses)
        return 1 - xp.abs(xp.trace(wanted.conj().T @ gate) / levels) ** 2

    return lib.value_and_grad(infidelity), (random.normal(size=(steps, 2)),)


def split_step(lib, size, steps):
    """The nonlinear Schrödinger equation, by its potential."""
    xp, dt = lib.xp, 0.005
    places = np.linspace(-10, 10, size, endpoint=False)
    kinetic = np.exp(-0.5j * dt * (2 * np.pi * np.fft.fftfreq(size, 20 / size)) ** 2)
    start, wanted = np.exp(-(places**2)) + 0j, np.exp(-((places - 1) ** 2))

    def misfit(potential):
        def step(wave, _):
            wave = wave * xp.exp(-1j * dt * (potential + xp.abs(wave) ** 2))
            return xp.fft.ifft(kinetic * xp.fft.fft(wave))

        return xp.sum((xp.abs(lib.loop(step, xp.asarray(start), steps)) ** 2 - wanted) ** 2)

    return lib.value_and_grad(misfit), (0.5 * places**2,)


def _random():
    return np.random.default_rng(0)


# Each at two sizes.
PROBLEMS = {
    gaussian_mixture: [(10, 25, 1000), (32, 50, 1000)],
    bundle_adjustment: [(1000,), (100_000,)],
    lstm: [(2, 256), (4, 4096)],
    k_means: [(1000, 10, 8), (10_000, 100, 16)],
    log_sum_exp: [(2500,), (1_280_000,)],
    polynomial_fit: [(1024, 16), (16_384, 128)],
    shifted_ode: [(1000, 100), (100_000, 20)],
    saddle_point: [(2,), (100,)],
    phase_retrieval: [(32, 4), (256, 4)],
    quantum_control: [(4, 100), (16, 100)],
    split_step: [(256, 200), (4096, 200)],
}
