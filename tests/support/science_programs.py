"""Small programs from different sciences, in everyday style: scalar functions of `x`."""

import numpy as np
import scipy

PROGRAMS = []


def program(*x):
    def register(function):
        PROGRAMS.append((function, np.array(x, float)))
        return function

    return register


@program(0.9, 0.25, 0.3)
def epidemic(x):
    beta, gamma, reported = x
    state = np.zeros((16, 3))
    state[0] = [990, 10, 0]
    for day in range(15):
        s, i, _ = state[day]
        infections, recoveries = beta * s * i / 1000, gamma * i
        state[day + 1] = state[day] + np.array([-infections, infections - recoveries, recoveries])
    cases = -np.diff(state[:, 0]) * reported
    counts = [3, 4, 8, 11, 17, 25, 33, 40, 41, 35, 26, 18, 11, 7, 4]
    return scipy.stats.poisson.logpmf(counts, cases).sum()


@program(1.0, 0.1, 0.05, 1.1, 0.3)
def three_bodies(x):
    masses = np.array([1.0, x[4], 0.01])
    position = np.array([[0, 0], [x[0], x[1]], [-2.0, 0.5]])
    velocity = np.zeros_like(position)
    velocity[1:] = [[x[2], x[3]], [0, -0.7]]
    for _ in range(10):
        offsets = position[None] - position[:, None]
        distances = np.linalg.norm(offsets, axis=-1)
        np.fill_diagonal(distances, np.inf)
        velocity += 0.05 * np.einsum("j,ijk->ik", masses, offsets / distances[..., None] ** 3)
        position += 0.05 * velocity
    return np.hypot(*position[1]) + np.average(velocity[:, 0] ** 2, weights=masses)


@program(1.0, 0.8, 1.2, 0.9, 0.4)
def huckel_molecule(x):
    h = np.zeros((5, 5))
    for atom, bond in enumerate(x[:4]):
        h[atom, atom + 1] = h[atom + 1, atom] = -bond
    h[0, 0] -= x[4]
    energies, orbitals = np.linalg.eigh(h)
    density = 2 * orbitals[:, :2] @ orbitals[:, :2].T
    return 2 * energies[:2].sum() + np.var(np.diag(density))


@program(0.3, -0.5, 0.2)
def lens_aberration(x):
    u, v = np.meshgrid(np.linspace(-1, 1, 9), np.linspace(-1, 1, 9))
    radius = np.sqrt(u**2 + v**2)
    pupil = np.exp(1j * (x[0] * radius**2 + x[1] * u * radius**2 + x[2] * u * v))
    pupil[radius > 1] = 0
    image = np.abs(np.fft.fftshift(np.fft.fft2(np.pad(pupil, 3)))) ** 2
    image /= image.sum()
    return image.max() + np.sum(image * np.arange(15))


@program(100.0, 0.03, 0.25)
def american_option(x):
    spot, rate, volatility = x
    steps, strike = 12, 103.0
    up = np.exp(volatility / np.sqrt(steps))
    chance = (np.exp(rate / steps) - 1 / up) / (up - 1 / up)
    prices = spot * up ** np.arange(-steps, steps + 1, 2)
    values = np.maximum(strike - prices, 0)
    for n in range(steps, 0, -1):
        values[:n] = (chance * values[1 : n + 1] + (1 - chance) * values[:n]) / np.exp(rate / steps)
        prices *= up
        np.maximum(values[:n], strike - prices[:n], out=values[:n])
    d = (np.log(spot / strike) + rate) / volatility
    return values[0] - strike * scipy.stats.norm.cdf(-d)


@program(1.0, 1.5, 0.7, 1.2, 0.9, 1.3)
def truss(x):
    nodes = np.array([[0, 0], [2, 0], [1, x[5]], [3, 1.0]])
    stiffness = np.zeros((8, 8))
    for area, (a, b) in zip(x, [(0, 2), (1, 2), (2, 3), (1, 3), (0, 3)], strict=False):
        span = nodes[b] - nodes[a]
        length = np.linalg.norm(span)
        direction = np.r_[-span, span] / length
        freedoms = [2 * a, 2 * a + 1, 2 * b, 2 * b + 1]
        stiffness[np.ix_(freedoms, freedoms)] += area / length * np.outer(direction, direction)
    load = np.array([0, -0.2, 0, -1.0])
    return load @ scipy.linalg.solve(stiffness[4:, 4:], load, assume_a="pos")


@program(0.1, 0.3, 0.25, 2.0)
def phylogeny(x):
    rates = np.ones((4, 4))
    rates[[0, 2, 1, 3], [2, 0, 3, 1]] = x[3]
    rates[np.diag_indices(4)] = 0
    rates -= np.diag(rates.sum(axis=1))
    partial = np.ones((4, 6))
    for length, sequence in zip(x, ["ACGTAC", "ACGTTC", "GCGAAC"], strict=False):
        partial *= scipy.linalg.expm(rates * length)[:, ["ACGT".index(base) for base in sequence]]
    return np.log(partial.mean(axis=0)).sum()


@program(0.5, -0.3, 1.0, -1.0, 0.8)
def hidden_markov_model(x):
    transitions = scipy.special.log_softmax(np.array([[x[0], 0], [0, x[1]]]), axis=1)
    signal = np.array([1.2, 0.7, -0.9, np.nan, -1.4, 0.3])
    emissions = scipy.stats.norm.logpdf(signal[:, None], loc=x[2:4], scale=x[4])
    emissions[np.isnan(emissions)] = 0
    forward = np.log([0.5, 0.5])
    for row in emissions:
        forward = scipy.special.logsumexp(forward[:, None] + transitions, axis=0) + row
    return np.logaddexp.reduce(forward)


@program(1.5, 2.2, 1.8, 2.6)
def seismic_trace(x):
    speed = np.interp(np.arange(24), [0, 8, 15, 23], x)
    time = np.linspace(-1, 1, 9)
    wavelet = (1 - 8 * time**2) * np.exp(-4 * time**2)
    earlier, field, trace = np.zeros(24), np.zeros(24), []
    for step in range(20):
        earlier[1:-1] = 2 * field[1:-1] - earlier[1:-1] + 0.1 * speed[1:-1] ** 2 * np.diff(field, 2)
        earlier, field = field, earlier
        if step < len(wavelet):
            field[5] += wavelet[step]
        trace.append(field[9])
    return np.trapezoid(np.convolve(trace, wavelet, mode="same") ** 2, dx=0.1)


@program(0.4, -0.7, 0.2)
def survival_analysis(x):
    random = np.random.default_rng(1)
    covariates, times = random.normal(size=(12, 3)), random.exponential(size=12)
    died = random.random(12) < 0.7
    order = np.argsort(-times)
    risk = covariates @ x
    at_risk = np.cumsum(np.exp(risk[order]))
    spread = np.percentile(risk, 75) - np.median(risk)
    return np.sum((risk[order] - np.log(at_risk))[died[order]]) - 0.1 * spread


@program(0.8, 0.3, 0.05)
def groundwater(x):
    conductance = x[0] * np.exp(-x[1] * np.linspace(0, 1, 9))
    bands = np.zeros((3, 8))
    bands[0, 1:] = bands[2, :-1] = -conductance[1:-1]
    bands[1] = 1 + conductance[:-1] + conductance[1:]
    head = np.full(8, 1.0)
    for rain in (0.0, 2.0, 0.5):
        head = scipy.linalg.solve_banded((1, 1), bands, head + x[2] * rain)
    drawdown = scipy.special.exp1(0.1 / x[0]) + scipy.special.k0(x[1])
    return np.std(np.gradient(head, 0.5)) + np.clip(head, 0.6, 2).mean() * drawdown


@program(0.3, 0.7, 0.1, 0.9, 0.45, 0.2, 0.62, 0.85)
def particles_in_cells(x):
    position, speed = x[:4].copy(), x[4:] - 0.5
    wavenumbers = 2 * np.pi * np.fft.rfftfreq(7, 1 / 7)
    for _ in range(3):
        cell = np.floor(position * 7).astype(int)
        share = position * 7 - cell
        density = np.bincount(cell, 1 - share, minlength=7)
        np.add.at(density, (cell + 1) % 7, share)
        spectrum = np.fft.rfft(density - density.mean())
        spectrum[1:] /= 1j * wavenumbers[1:]
        field = np.fft.irfft(spectrum, 7)
        speed += 0.1 * ((1 - share) * field[cell] + share * np.roll(field, -1).take(cell))
        position += 0.1 * speed
        position %= 1
    return np.sum(speed**2) + np.sum(field**2)


@program(0.3, -0.2, 0.5, 0.1)
def protein_alignment(x):
    reference = np.random.default_rng(2).normal(size=(5, 3))
    c, s = np.cos(x[0]), np.sin(x[0])
    moved = np.asarray(reference @ np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]]))
    moved[2] += x[1:]
    moved -= moved.mean(0, keepdims=True)
    u, _, vt = np.linalg.svd(moved.T @ reference)
    u[:, -1] *= np.sign(np.linalg.det(u @ vt))
    normal = np.cross(moved[1] - moved[0], moved[2] - moved[0])
    slope = np.polyfit(moved[:, 0], moved[:, 1], 1)[0]
    return np.sqrt(np.mean((moved @ u @ vt - reference) ** 2)) + 0.1 * normal[2] + slope
