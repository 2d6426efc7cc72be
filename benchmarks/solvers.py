"""Value and gradient through stock SciPy, beside SciPy's value alone, and beside diffrax.

Usage: python benchmarks/solvers.py [--rounds N] [--no-diffrax] [sparse] [odes] [root]
"""

import argparse

import numpy as np
from scipy import optimize, sparse
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import spsolve
from timing import race

import tapelib as tl


def conduction(side):
    """The mean temperature of a heated plate, by the conductances of its links."""
    nodes = np.arange(side**2).reshape(side, side)
    a = np.concatenate([nodes[:-1].ravel(), nodes[:, :-1].ravel()])
    b = np.concatenate([nodes[1:].ravel(), nodes[:, 1:].ravel()])
    places = np.concatenate([a, b, a, b]), np.concatenate([a, b, b, a])

    def f(logs):
        k = np.exp(logs)
        matrix = sparse.coo_array((np.concatenate([k, k, -k, -k]), places)).tocsc()
        return spsolve(matrix[side:, side:], np.ones(side**2 - side)).mean()

    return f, np.random.default_rng(0).normal(size=len(a))


def ratio(times, name, other):
    return np.median(np.divide(times[name], times[other]))


def sparse_systems(rounds):
    print("| Unknowns | SciPy's value, ms | with gradient |\n|--:|--:|--:|")
    for side in (142, 448):
        f, x = conduction(side)
        ours = tl.value_and_grad(f)
        slope = (f(x + 1e-5 * x) - f(x - 1e-5 * x)) / 2e-5
        np.testing.assert_allclose(ours(x)[1] @ x, slope, 1e-4)
        times = race({"SciPy": lambda: f(x), "tapelib": lambda: ours(x)}, rounds)  # noqa: B023
        alone, cost = 1e3 * np.median(times["SciPy"]), ratio(times, "tapelib", "SciPy")
        print(f"| {side**2 - side:,} | {alone:.0f} | {cost:.2f}× |", flush=True)


def seir(t, y, p):
    infected, ill, recovered = p[0] * y[0] * y[2], p[1] * y[1], p[2] * y[2]
    return [-infected, infected - ill, ill - recovered, recovered]


def robertson(t, y, p):
    slow, fast, back = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]


# The rate, its parameters, the first state, the times, and the methods of SciPy and of diffrax.
ODES = {
    "SEIR": (seir, [0.5, 0.2, 0.1], [0.999, 0, 1e-3, 0], np.arange(1.0, 161), "RK45", "Dopri5"),
    "Robertson": (
        robertson,
        [0.04, 3e7, 1e4],
        [1, 0, 0],
        np.logspace(-3, 5, 25),
        "Radau",
        "Kvaerno5",
    ),
}


def misfit(rate, _, y0, times, method, __, rtol):
    def f(logs):
        options = {"args": (np.exp(logs),), "rtol": rtol, "atol": rtol * 1e-4}
        return np.sum(
            (solve_ivp(rate, (0, times[-1]), y0, method, times, **options).y[2] - 0.1) ** 2
        )

    return f


def by_diffrax(rate, _, y0, times, __, method, rtol, is_forward):
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def f(logs):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda *args: jnp.stack(rate(*args))),
            getattr(diffrax, method)(),
            0.0,
            times[-1],
            None,
            jnp.array(y0, float),
            jnp.exp(logs),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol, rtol * 1e-4),
            adjoint=diffrax.ForwardMode() if is_forward else diffrax.RecursiveCheckpointAdjoint(),
        )
        return (jnp.sum((solution.ys[:, 2] - 0.1) ** 2),) * 2

    both = jax.jit((jax.jacfwd if is_forward else jax.grad)(f, has_aux=True))
    return lambda x: jax.block_until_ready(both(x))[::-1]


def odes(rounds, has_diffrax):
    """Diffrax gets its faster mode, and its loosest tolerance within ten times our error."""
    print("| Problem | SciPy's value, ms | eager | compiled | compiled, against diffrax |")
    print("|---|--:|--:|--:|--:|")
    for name, problem in ODES.items():
        f, fine, x = misfit(*problem, 1e-6), misfit(*problem, 1e-11), np.log(problem[1])
        exact = np.array([fine(x + h) - fine(x - h) for h in 1e-4 * np.eye(3)]) / 2e-4

        def error(job, x=x, exact=exact):
            return np.linalg.norm(job(x)[1] - exact) / np.linalg.norm(exact)

        jobs = {"SciPy": f, "eager": tl.value_and_grad(f)}
        jobs["compiled"] = tl.function(jobs["eager"], jit_compile=True)
        ours = error(jobs["compiled"])
        assert max(error(jobs["eager"]), ours) < 1e-5
        for is_forward in (False, True) if has_diffrax else ():
            tries = (by_diffrax(*problem, 10.0**-digits, is_forward) for digits in range(4, 11))
            jobs[is_forward] = next(job for job in tries if error(job) < 10 * ours)
        times = race({key: lambda job=job, x=x: job(x) for key, job in jobs.items()}, rounds)
        costs = [ratio(times, way, "SciPy") for way in ("eager", "compiled")]
        against = max(ratio(times, "compiled", way) for way in (0, 1)) if has_diffrax else np.nan
        cells = " | ".join(f"{cost:.2g}×" for cost in (*costs, against))
        print(f"| {name} | {1e3 * np.median(times['SciPy']):.3g} | {cells} |", flush=True)


def root(rounds):
    def residual(x, p):
        return x**3 + np.cumsum(x) - p

    def solve(p):
        return optimize.fsolve(residual, np.ones(len(p)), (p,))

    p, ours = np.linspace(1, 9, 10), tl.implicit_root(residual, solve)
    times = race({"solve": lambda: solve(p), "root": lambda: ours(p)}, rounds)
    print(f"implicit_root with no derivative: {ratio(times, 'root', 'solve'):.2f}× its solve")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["sparse", "odes", "root"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-diffrax", action="store_true")
    options = parser.parse_args()
    if "sparse" in options.parts:
        sparse_systems(options.rounds)
    if "odes" in options.parts:
        odes(options.rounds, not options.no_diffrax)
    if "root" in options.parts:
        root(options.rounds)


if __name__ == "__main__":
    main()
