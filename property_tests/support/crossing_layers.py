"""Each feature as a layer around a function, beside what it means in plain NumPy.

A function takes an array `x`, which it may write to, and a scalar `w`, and gives an array like `x`.
A layer takes the function `f` inside it and those two, and gives such an array again. A meaning
also takes `k`, the value of the Variable that the innermost function reads.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tapelib as tl
from tapelib import runtime
from tests.support.numerical import directional_derivative

K = 0.8


class World(NamedTuple):
    """What the layers of one stack share."""

    variable: tl.Variable
    twice: tl.Variable
    custom: str
    components: list[str]
    # `tl.function`, with a memory, so that later calls meet the graphs of earlier ones.
    function: Callable[..., Any]


class Layer(NamedTuple):
    run: Callable[..., Any]
    meaning: Callable[..., Any]
    # How often the meaning calls the function inside.
    calls: int = 1
    differentiates: bool = False


LAYERS: dict[str, Layer] = {}


def layer(meaning, calls=1, differentiates=False):
    def declare(run):
        LAYERS[run.__name__] = Layer(run, meaning, calls, differentiates)
        return run

    return declare


def unchanged(f, x, w, k, step):
    return f(x, w, k)


def tensor(x):
    return x if isinstance(x, tl.Tensor) else tl.constant(x)


def innermost(program, x, w, k):
    x[..., :1] *= np.cos(x[..., -1:])
    return np.sin(x * w + 0.1 * k * program(x))


# Derivatives. The directions depend on `x`, so the layers outside track, batch and place them too.


def directions(x):
    return np.cos(2 * x), 0.5 * np.sin(x + 1), 0.3


def joined(y, derivative):
    return 0.5 * y + 0.1 * np.tanh(derivative)


def along(moves_x, moves_w, moves_k):
    def meaning(f, x, w, k, step):
        u, v, s = directions(x)
        moves = [moves_x * v, moves_w * s, moves_k * s]
        [tangent] = directional_derivative(f, [x, w, k], moves, step)
        return joined(f(x, w, k), np.sum(u * tangent))

    return layer(meaning, 5, differentiates=True)


by_both, by_x, by_variable = along(1, 1, 0), along(1, 0, 0), along(0, 0, 1)


@by_both
def vjp(f, x, w, world):
    u, v, s = directions(x)
    y, pullback = tl.vjp(f, x, w)
    dx, dw = pullback(u)
    return joined(y, np.sum(dx * v) + dw * s)


@by_x
def grad(f, x, w, world):
    u, v, _ = directions(x)
    dx, y = tl.grad(lambda x: (np.sum(u * (y := f(x, w))), y), has_aux=True)(x)
    return joined(y, np.sum(dx * v))


@by_both
def jvp(f, x, w, world):
    u, v, s = directions(x)
    y, tangent = tl.jvp(f, (x, w), (v, s))
    return joined(y, np.sum(u * tangent))


@by_both
def tape(f, x, w, world):
    (u, v, s), sources = directions(x), [tensor(x), tensor(w)]
    with tl.GradientTape() as recorder:
        recorder.watch(sources)
        y = f(*sources)
    dx, dw = recorder.gradient(y, sources, u)
    return joined(y, np.sum(dx * v) + dw * s)


@by_x
def accumulator(f, x, w, world):
    (u, v, _), x = directions(x), tensor(x)
    with tl.ForwardAccumulator(x, v) as recorder:
        y = f(x, w)
    return joined(y, np.sum(u * recorder.jvp(y)))


@by_variable
def tape_of_variable(f, x, w, world):
    u, _, s = directions(x)
    with tl.GradientTape() as recorder:
        y = tensor(f(x, w))
    return joined(y, s * recorder.gradient(y, world.variable, u, "zero"))


@by_variable
def accumulator_of_variable(f, x, w, world):
    u, _, s = directions(x)
    with tl.ForwardAccumulator(world.variable, s) as recorder:
        y = tensor(f(x, w))
    return joined(y, np.sum(u * recorder.jvp(y, "zero")))


def by_jacobian(mode, f, x, w):
    u, v, _ = directions(x)
    matrix = tl.jacobian(f, mode=mode)(x, w)
    return joined(f(x, w), np.sum(np.multiply.outer(u, v) * matrix))


@by_x
def forward_jacobian(f, x, w, world):
    return by_jacobian("forward", f, x, w)


@by_x
def reverse_jacobian(f, x, w, world):
    return by_jacobian("reverse", f, x, w)


@by_x
def jacobian_of_tape(f, x, w, world):
    (u, v, _), x = directions(x), tensor(x)
    with tl.GradientTape(persistent=True) as recorder:
        recorder.watch(x)
        y = f(np.copy(x), w)
    # Each backward pass must leave the tape as it was.
    first, matrix = recorder.gradient(y, x, u), recorder.jacobian(y, x)
    return joined(y, 0.5 * np.sum(first * v) + 0.5 * np.sum(np.multiply.outer(u, v) * matrix))


@by_x
def batched_accumulator(f, x, w, world):
    (u, v, _), x = directions(x), tensor(x)
    with tl.ForwardAccumulator(x, np.stack([v + u, u]), batched=True) as recorder:
        y = f(x, w)
    first, second = recorder.jvp(y)
    return joined(y, np.sum(u * (first - second)))


# Two examples at once


def examples(x):
    return [np.copy(x), np.cos(x)]


def of_examples(f, x, w, k, step):
    first, second = (f(example, w, k) for example in examples(x))
    return first - 0.5 * second


@layer(of_examples, 2)
def vmap(f, x, w, world):
    first, second = tl.vmap(lambda x: f(x, w))(np.stack(examples(x)))
    return first - 0.5 * second


@layer(lambda f, x, w, k, step: f(x, w, k) - 0.5 * f(x, -w, k), 2)
def vmap_of_scalar(f, x, w, world):
    ys = tl.vmap(f, (None, 0), -1)(x, np.stack([w, -w]))
    return ys[..., 0] - 0.5 * ys[..., 1]


def on_components(f, x, w, both):
    first, second = both.unpack(f(*both.pack([(x, w) for x in examples(x)])))
    return first - 0.5 * second


@layer(of_examples, 2)
def parallel(f, x, w, world):
    return on_components(f, x, w, runtime.ParallelDevice(world.components))


@layer(of_examples, 2)
def asynchronous_parallel(f, x, w, world):
    return on_components(f, x, w, runtime.ParallelDevice(world.components, asynchronous=True))


@layer(of_examples, 2)
def all_reduce(f, x, w, world):
    def mean(_, xs, cs):
        return runtime.all_reduce(cs[0] * f(xs[0], w), "mean")

    summed = runtime.data_parallel(mean, world.components)
    return summed((), np.stack(examples(x)), np.array([1.0, -0.5]))


@layer(of_examples, 2)
def data_parallel(f, x, w, world):
    summed = runtime.data_parallel(lambda w, xs, cs: cs[0] * f(xs[0], w), world.components)
    return summed(w, np.stack(examples(x)), np.array([1.0, -0.5]))


# Graphs


@layer(unchanged)
def function(f, x, w, world):
    return world.function(f)(x, w)


@layer(unchanged)
def function_with_closure(f, x, w, world):
    return tl.function(lambda x: f(x, w))(x)


@layer(unchanged)
def compiled(f, x, w, world):
    return world.function(f, jit_compile=True)(x, w)


# A graph that is loaded has Variables of its own.
@layer(lambda f, x, w, k, step: f(x, w, K))
def saved(f, x, w, world):
    with tempfile.TemporaryDirectory() as folder:
        tl.function(f).trace(x, w).save(path := Path(folder, "graph.tlg"))
        return tl.graph.load(path)(x, w)


# The function runs inside a transform, but on values that the transform has no part in.


@layer(unchanged)
def beside_vmap(f, x, w, world):
    return np.sum(tl.vmap(lambda c: c * f(np.copy(x), w))(np.array([0.25, 0.75])), 0)


@layer(unchanged)
def beside_grad(f, x, w, world):
    return tl.grad(lambda c: np.sum(c * f(np.copy(x), w)))(np.ones(x.shape))


@layer(unchanged)
def beside_jvp(f, x, w, world):
    return tl.jvp(lambda c: c * f(np.copy(x), w), (0.5,), (1.0,))[1]


@layer(unchanged)
def beside_jacobian(f, x, w, world):
    return tl.jacobian(lambda c: np.sum(c) * f(np.copy(x), w), mode="forward")(np.ones(2))[..., 1]


@layer(unchanged)
def beside_function(f, x, w, world):
    return tl.function(lambda c: c * f(np.copy(x), w))(1.0)


@layer(unchanged)
def beside_scan(f, x, w, world):
    return tl.scan(lambda y, c: (y + c * f(np.copy(x), w), None), 0 * x, [0.25, 0.75])[0]


# Blocks


def in_block(name, block):
    def run(f, x, w, world):
        with block(world):
            return f(x, w)

    LAYERS[name] = Layer(run, unchanged)


in_block("another_cpu", lambda world: tl.device("CPU:1"))
in_block("custom_device", lambda world: tl.device(world.custom))
in_block("asynchronous", lambda world: runtime.Executor(asynchronous=True))
in_block("check_numerics", lambda world: tl.debug.check_numerics())


# Control flow


def of_steps(f, x, w, k, step):
    first = f(x, w, k)
    return f(0.5 * first, w, k) + 0.25 * first


def by_scan(f, x, w, checkpoints):
    def step(x, scale):
        y = f(scale * x, w)
        return y, y

    last, ys = tl.scan(step, x, [1.0, 0.5], checkpoints=checkpoints)
    return last + 0.25 * ys[0]


@layer(of_steps, 2)
def scan(f, x, w, world):
    return by_scan(f, x, w, None)


@layer(of_steps, 2)
def checkpoints(f, x, w, world):
    return by_scan(f, x, w, 1)


def is_chosen(x):
    """As a rule, true for one of `examples(x)` only."""
    return np.mean(x) < 0.5


@layer(lambda f, x, w, k, step: f(x, w, k) if is_chosen(x) else w * x)
def cond(f, x, w, world):
    return tl.cond(is_chosen(x), lambda x: f(x, w), lambda x: w * x, x)


@layer(lambda f, x, w, k, step: f(f(x, w, k), w, k) if is_chosen(x) else f(x, w, k), 2)
def while_loop(f, x, w, world):
    start = np.where(is_chosen(x), 2, 1), x
    return tl.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, f(s[1], w)), start)[1]


# Rules and state of the user's own


@layer(unchanged)
def recompute_grad(f, x, w, world):
    # Its arguments are read-only.
    return tl.recompute_grad(lambda x, w: f(np.copy(x), w))(x, w)


@tl.custom_gradient
def sine_with_rule(x, w):
    return w * np.sin(x), lambda g: (g * w * np.cos(x), np.sum(g * np.sin(x)))


def plain_sine(x, w):
    return np.asarray(w) * np.sin(np.asarray(x))


def sine_jvp(tangents, out, x, w):
    partials = w * np.cos(x), np.sin(x)
    return sum(t * p for t, p in zip(tangents, partials, strict=True) if t is not None)


def sine_vjp(g, out, x, w):
    return g * w * np.cos(x), np.sum(g * np.sin(x))


def around(name, g, plain=plain_sine):
    """A layer that calls `g` before the function and after it. `plain` is the same in NumPy."""
    LAYERS[name] = Layer(
        lambda f, x, w, world: g(f(g(x, w) + 0.1, w), w),
        lambda f, x, w, k, step: plain(f(plain(x, w) + 0.1, w, k), w),
    )


around("custom_gradient", sine_with_rule)
around("primitive_with_vjp", tl.primitive(plain_sine, vjp=sine_vjp))
around("primitive_with_jvp", tl.primitive(plain_sine, jvp=sine_jvp))
around("implicit_root", tl.implicit_root(lambda y, x, w: np.sinh(y - w * np.sin(x)), plain_sine))


@layer(unchanged)
def rule_by_tape(f, x, w, world):
    @tl.custom_gradient
    def with_rule(x, w):
        def rule(g, variables=()):
            with tl.GradientTape() as recorder:
                recorder.watch(sources := [tensor(x), tensor(w)])
                y = f(np.copy(sources[0]), sources[1])
            found = recorder.gradient(y, [sources, list(variables)], g, "zero")
            return found if variables else found[0]

        return f(np.copy(x), w), rule

    return with_rule(x, w)


def by_own_values(x, w):
    """Indices and masks that come from the data, and a function that has to see the values."""
    y = np.ravel(x)[np.argsort(np.ravel(x))]
    y[np.argmax(y)] *= 0.5
    y[y < -0.55] = 0.25
    return (y + 0.1 * w * np.convolve(y, y)[: y.size]).reshape(x.shape)


def of_matrix(x, w):
    flat = np.ravel(x)
    matrix = np.eye(flat.size) + w * w * np.outer(flat, flat)
    factor = np.linalg.cholesky(matrix)
    return (np.linalg.solve(factor, flat) * np.linalg.slogdet(matrix)[1] + flat).reshape(x.shape)


around("data_as_index", by_own_values, by_own_values)
around("linear_algebra", of_matrix, of_matrix)


# An assignment drops the derivative, and this one may be repeated.
@layer(lambda f, x, w, k, step: 2 * K * f(x, w, k))
def assignment(f, x, w, world):
    world.twice.assign(2 * world.variable)
    return world.twice * f(x, w)


def stacked(names, program, world):
    """The function that these layers make, outermost first."""
    if not names:
        return lambda x, w: innermost(program, x, w, world.variable)
    f = stacked(names[1:], program, world)
    return lambda x, w: LAYERS[names[0]].run(f, x, w, world)


def meaning_of(names, program, step):
    if not names:
        return lambda x, w, k: innermost(program, np.copy(x), w, k)
    f = meaning_of(names[1:], program, step)
    return lambda x, w, k: LAYERS[names[0]].meaning(f, x, w, k, step)
