"""`kernels.py`, rewritten for JAX: each loop a `scan` of fixed length, with masks for slices.

Inner loops are vectorised wherever the result stays the same. JAX cannot take the gradient of a
`while`, so those two kernels are told their number of steps.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

jax.config.update("jax_enable_x64", True)


def repeat(step, state, *bounds):
    return lax.scan(lambda x, i: (step(x, i), None), state, jnp.arange(*bounds))[0]


def lu(a):
    places = jnp.arange(len(a))

    def step(a, k):
        factors = jnp.where(places > k, a[:, k] / a[k, k], 0)
        a = a - jnp.outer(factors, jnp.where(places > k, a[k], 0))
        return a.at[:, k].set(jnp.where(places > k, factors, a[:, k]))

    return jnp.sum(repeat(step, a, len(a)) ** 2)


def lower_factor(a):
    places = jnp.arange(len(a))

    def step(low, j):
        rest = a[:, j] - low @ low[j]
        return low.at[:, j].set(jnp.where(places >= j, rest / jnp.sqrt(rest[j]), 0))

    return repeat(step, jnp.zeros_like(a), len(a))


def gram_schmidt(a):
    def step(q, k):
        unit = q[:, k] / jnp.linalg.norm(q[:, k])
        overlaps = jnp.where(jnp.arange(a.shape[1]) > k, unit @ q, 0)
        return (q - jnp.outer(unit, overlaps)).at[:, k].set(unit)

    return jnp.sum(repeat(step, a, a.shape[1]) * a)


def gauss_seidel(source):
    def sweep(u, _):
        def row(above, given):
            known = above + given
            _, new = lax.scan(lambda left, x: (0.25 * (left + x),) * 2, 0.0, known)
            return new, new

        later = u[2:, 1:-1] + u[1:-1, 2:] + source[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].set(lax.scan(row, u[0, 1:-1], later)[1])

    return jnp.sum(repeat(sweep, jnp.zeros_like(source), 20) ** 2)


def tridiagonal(bands):
    lower, diagonal, upper, right = bands

    def down(before, row):
        factor = row[0] / before[0]
        return ((row[1] - factor * row[2], row[3] - factor * before[1]),) * 2

    rows = lower[1:], diagonal[1:], upper[:-1], right[1:]
    _, (d, r) = lax.scan(down, (diagonal[0], right[0]), rows)
    rows = jnp.append(right[0], r), upper.at[-1].set(0), jnp.append(diagonal[0], d)
    _, x = lax.scan(lambda x, row: ((row[0] - row[1] * x) / row[2],) * 2, 0.0, rows, reverse=True)
    return jnp.sum(x * x)


def levinson_durbin(r):
    places = jnp.arange(len(r))

    def step(state, k):
        y, alpha, beta = state
        beta *= 1 - alpha * alpha
        flipped = jnp.where(places < k, jnp.roll(y[::-1], k), 0)
        alpha = -(r[k] + r @ flipped) / beta
        return (y + alpha * flipped).at[k].set(alpha), alpha, beta

    first = jnp.zeros_like(r).at[0].set(-r[0]), -r[0], jnp.float64(1)
    return jnp.sum(repeat(step, first, 1, len(r))[0] ** 2)


def csr_product(values, pointers, columns, x):
    rows = jnp.repeat(jnp.arange(len(x)), jnp.diff(pointers), total_repeat_length=len(values))
    return jnp.sum(jax.ops.segment_sum(values * x[columns], rows, len(x), True) ** 2)


def burgers(u):
    def step(u, _):
        left, mid, right = u[:-2], u[1:-1], u[2:]
        return u.at[1:-1].set(mid - 0.1 * mid * (mid - left) + 0.2 * (right - 2 * mid + left))

    return jnp.sum(repeat(step, u, 200) ** 2)


def neighbours(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def heat(conductivity):
    def step(u, _):
        change = 0.2 * conductivity[1:-1, 1:-1] * (neighbours(u) - 4 * u[1:-1, 1:-1])
        return u + jnp.pad(change, 1)

    return jnp.sum(repeat(step, jnp.zeros_like(conductivity).at[0].set(1), 100) ** 2)


def flow_step(force, u):
    return jnp.pad(0.25 * neighbours(u) + 1e-3 * force[1:-1, 1:-1] * (1 + 0.1 * u[1:-1, 1:-1]), 1)


def flow(force):
    def step(state):
        count, old, _ = state
        u = flow_step(force, old)
        return count + 1, u, jnp.sum(jnp.abs(u - old)) / jnp.sum(jnp.abs(u))

    count = int(lax.while_loop(lambda x: x[2] > 1e-4, step, (0, 0 * force, 1.0))[0])
    return compiled(
        lambda f: jnp.sum(repeat(lambda u, _: flow_step(f, u), 0 * f, count) ** 2), force
    )


def bodies(start):
    def step(state, _):
        x, y, u, v = state
        dx, dy = x - x[:, None], y - y[:, None]
        square = dx**2 + dy**2
        pull = jnp.where(square > 0, (square + 0.01) ** -1.5, 0)
        u, v = u + 1e-4 * jnp.sum(dx * pull, 1), v + 1e-4 * jnp.sum(dy * pull, 1)
        return x + 1e-2 * u, y + 1e-2 * v, u, v

    _, _, u, v = repeat(step, tuple(start), 20)
    return jnp.sum(u * u + v * v)


def heun_step(mu, end, state):
    t, h, x, v = state
    h = jnp.minimum(h, end - t)
    a = mu * (1 - x * x) * v - x
    x1, v1 = x + h * v, v + h * a
    a1 = mu * (1 - x1 * x1) * v1 - x1
    error = 0.5 * h * jnp.maximum(abs(v1 - v), abs(a1 - a))
    taken = jnp.where(error < 1e-6, h, 0)
    h *= jnp.where(error > 8e-7, 0.7, 1.1)
    return t + taken, h, x + 0.5 * taken * (v + v1), v + 0.5 * taken * (a + a1)


def adaptive(parameters, end):
    def first(p):
        return jnp.float64(0), jnp.float64(1e-3), p[1], p[2]

    def counted(state):
        return state[0] + 1, heun_step(parameters[0], end, state[1])

    count = int(lax.while_loop(lambda x: x[1][0] < end, counted, (0, first(parameters)))[0])

    def f(p):
        _, _, x, v = repeat(lambda state, _: heun_step(p[0], end, state), first(p), count)
        return x * x + v * v

    return compiled(f, parameters)


def time_warping(a, b):
    def row(above, value):
        def cell(left, given):
            return (given[0] + jnp.minimum(given[1], left),) * 2

        _, new = lax.scan(cell, 1e30, ((value - b) ** 2, jnp.minimum(above[1:], above[:-1])))
        return jnp.append(1e30, new), None

    return lax.scan(row, jnp.full(len(b) + 1, 1e30).at[0].set(0), a)[0][-1]


def pair_energy(x):
    square = sum((x[:, n, None] - x[:, n]) ** 2 for n in range(3))
    counts = jnp.tri(len(x), k=-1, dtype=bool) & (square <= 4)
    return jnp.sum(jnp.where(counts, jnp.exp(-square) / (1 + square), 0))


def compiled(f, *arguments):
    both, arguments = jax.jit(jax.value_and_grad(f)), list(map(jnp.asarray, arguments))
    return lambda: list(map(np.asarray, both(*arguments)))


FORMS = {
    name: functools.partial(compiled, f)
    for name, f in {
        "lu_by_elements": lu,
        "lu_by_slices": lu,
        "cholesky_by_elements": lambda a: jnp.sum(lower_factor(a)),
        "cholesky_by_slices": lambda a: jnp.sum(lower_factor(a) + jnp.triu(a, 1)),
        "gram_schmidt_by_elements": gram_schmidt,
        "gram_schmidt_by_slices": gram_schmidt,
        "gauss_seidel": gauss_seidel,
        "tridiagonal": tridiagonal,
        "levinson_durbin": levinson_durbin,
        "csr_product": csr_product,
        "burgers_by_elements": burgers,
        "heat_by_slices": heat,
        "bodies_with_masks": bodies,
        "time_warping": time_warping,
        "pair_energy_with_cutoff": pair_energy,
    }.items()
} | {"flow_to_convergence": flow, "adaptive_integrator": adaptive}
