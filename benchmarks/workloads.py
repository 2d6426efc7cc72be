"""The programs that are timed, each written once for every library.

A workload takes `xp`, the library's array namespace, and `data`, which converts a NumPy array to
the library's own array type. It returns a scalar function and the NumPy arrays to call it with.
Only spellings that NumPy, autograd and PyTorch share are used, so all run the same ops.

Those with a loop also take the form of it, by default a Python `for`, and a factor for its length.
"""

import numpy as np


def python_for(step, state, count, rows=None):
    for row in range(count) if rows is None else rows:
        state = step(state, row)
    return state


def scalar_ode(xp, data, loop=python_for):
    """A damped pendulum by Euler's method: 4,000 scalar ops."""

    def energy(stiffness, damping):
        def step(state, _):
            angle, speed = state
            speed = speed - 0.01 * (stiffness * xp.sin(angle) + damping * speed)
            return angle + 0.01 * speed, speed

        angle, speed = loop(step, (data(np.float64(1.0)), data(np.float64(0.0))), 500)
        return angle * angle + speed * speed

    return energy, (np.float64(9.81), np.float64(0.3))


def rk4(xp, data, loop=python_for):
    """Lorenz's 1996 model on 40 variables, 25 steps."""

    def rate(x):
        return (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + 8.0

    def step(x, _, dt=0.01):
        k1 = rate(x)
        k2 = rate(x + 0.5 * dt * k1)
        k3 = rate(x + 0.5 * dt * k2)
        k4 = rate(x + dt * k3)
        return x + dt / 6 * (k1 + 2.0 * k2 + 2.0 * k3 + k4)

    def final_energy(x):
        return xp.sum(loop(step, x, 25) ** 2)

    return final_energy, (_random().normal(size=40),)


def rosenbrock(xp, data):
    """1,000 variables."""

    def valley(x):
        return xp.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)

    return valley, (_random().normal(size=1000),)


def rnn(xp, data, loop=python_for):
    """32 units, 50 steps."""
    random = _random()
    inputs = random.normal(size=(50, 32))
    inputs = list(map(data, inputs)) if loop is python_for else data(inputs)
    start = data(np.zeros(32))

    def loss(recurrent, entering, bias):
        def step(state, x):
            return xp.tanh(recurrent @ state + entering @ x + bias)

        return xp.sum(loop(step, start, len(inputs), inputs) ** 2)

    return loss, (*random.normal(size=(2, 32, 32)) / 6, random.normal(size=32) / 6)


def logistic_regression(xp, data):
    """10,000 × 100."""
    random = _random()
    features = data(random.normal(size=(10_000, 100)))
    labels = data(random.choice([-1.0, 1.0], 10_000))

    def loss(weights):
        margins = labels * (features @ weights)
        return xp.mean(xp.log1p(xp.exp(-margins))) + 0.01 * xp.sum(weights**2)

    return loss, (random.normal(size=100) / 10,)


def mlp(xp, data):
    """784-256-256-10 in float32, with a batch of 128."""
    random = _random()
    images = data(random.normal(size=(128, 784)).astype(np.float32))
    targets = data(np.eye(10, dtype=np.float32)[random.integers(10, size=128)])

    def loss(w1, b1, w2, b2, w3, b3):
        logits = xp.tanh(xp.tanh(images @ w1 + b1) @ w2 + b2) @ w3 + b3
        return xp.mean(xp.log(xp.sum(xp.exp(logits), 1)) - xp.sum(logits * targets, 1))

    shapes = [(784, 256), (256,), (256, 256), (256,), (256, 10), (10,)]
    return loss, tuple((random.normal(size=shape) / 20).astype(np.float32) for shape in shapes)


def gaussian_process(xp, data):
    """The marginal likelihood of 300 points."""
    random = _random()
    points = random.uniform(0, 10, 300)
    distances = data((points[:, None] - points) ** 2)
    observed, identity = data(np.sin(points) + random.normal(size=300) / 10), data(np.eye(300))

    def cost(logs):
        kernel = xp.exp(logs[0]) * xp.exp(-0.5 * distances / xp.exp(logs[1]))
        factor = xp.linalg.cholesky(kernel + xp.exp(logs[2]) * identity)
        whitened = xp.linalg.solve(factor, observed)
        return 0.5 * xp.sum(whitened**2) + xp.sum(xp.log(xp.diag(factor)))

    return cost, (np.array([0.0, 0.5, -3.0]),)


def pair_potential(xp, data):
    """Lennard-Jones, 200 atoms."""
    identity, pairs = data(np.eye(200)), data(np.triu(np.ones((200, 200)), 1))
    lattice = np.indices((5, 5, 8)).reshape(3, -1).T * 1.1

    def energy(positions):
        separations = positions[:, None, :] - positions[None, :, :]
        inverse_sixth = (1.0 / (xp.sum(separations**2, -1) + identity)) ** 3
        return xp.sum(4.0 * pairs * (inverse_sixth**2 - inverse_sixth))

    return energy, (lattice + _random().normal(size=(200, 3)) / 20,)


def stencil(xp, data, loop=python_for):
    """20 steps of reaction and diffusion on 128 × 128."""

    def step(u, _):
        around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
        return u + 0.1 * (around - 4.0 * u) + 0.05 * u * (1.0 - u)

    def final_energy(u):
        return xp.sum(loop(step, u, 20) ** 2)

    return final_energy, (_random().uniform(size=(128, 128)),)


def elementwise(xp, data):
    """One formula on 10⁶ values."""

    def total(x):
        return xp.sum(xp.exp(-0.5 * x**2) * xp.sin(3.0 * x) + xp.log(1.0 + x * x))

    return total, (_random().normal(size=1_000_000),)


def _random():
    return np.random.default_rng(0)


SMALL = [scalar_ode, rk4, rosenbrock, rnn]
LARGE = [logistic_regression, mlp, gaussian_process, pair_potential, stencil, elementwise]
LOOPED = [scalar_ode, rk4, rnn, stencil]
