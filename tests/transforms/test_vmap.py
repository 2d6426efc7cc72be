import contextvars
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tapelib as tl
from tapelib.errors import CaptureError, ConversionError, NoRuleError, StateError
from tests.support.numerical import assert_close
from tests.support.unfollowed import as_float

XS = np.random.default_rng(0).normal(size=(4, 3))
W = np.array([0.5, -1.0, 2.0])


def looped(f, *batches):
    return np.array([np.asarray(f(*map(np.copy, row))) for row in zip(*batches, strict=True)])


def test_the_function_runs_once_and_sees_one_example():
    seen = []
    result = tl.vmap(lambda x: seen.append((x.shape, len(x), np.ndim(x))) or x @ W)(XS)
    assert seen == [((3,), 3, 1)]
    assert type(result) is np.ndarray
    assert_close(result, XS @ W)


@pytest.mark.parametrize("in_axis", [0, 1, -1])
@pytest.mark.parametrize("out_axis", [0, 1, -1])
def test_axes(in_axis, out_axis):
    x = np.arange(24.0).reshape(2, 3, 4)
    expected = np.stack([np.cumsum(y, 0) for y in np.moveaxis(x, in_axis, 0)], out_axis)
    assert_close(tl.vmap(lambda y: np.cumsum(y, 0), in_axis, out_axis)(x), expected)


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_axes_go_into_nests():
    def f(p, q, name, scale):
        return {"sum": scale * (p["x"] + p["w"] + q.left), "pair": (q.right, len(name) * p["w"])}

    in_axes, out_axes = ({"w": None, "x": 0}, 1, None), {"sum": 0, "pair": (1, None)}
    result = tl.vmap(f, in_axes, out_axes)({"x": XS, "w": W}, Pair(XS.T, XS.T), "ab", scale=2)
    assert_close(result["sum"], 2 * (2 * XS + W))
    assert_close(result["pair"][0], XS.T)
    assert_close(result["pair"][1], 2 * W)


def test_the_caller_owns_every_result_and_keeps_its_arguments():
    def f(x, w):
        x[0], w[1] = 9, x[1]
        return x, x, w, 1.5

    xs, w = XS.copy(), W.copy()
    first, second, third, number = tl.vmap(f, (0, None))(xs, w)
    assert (xs == XS).all() and (w == W).all()
    assert_close(third[:, 1], XS[:, 1])
    first[:], number[0] = 0, 0
    assert (second[:, 0] == 9).all() and number.tolist() == [0, 1.5, 1.5, 1.5]


@pytest.mark.parametrize(
    "given",
    [XS.tolist(), pd.DataFrame(XS), XS.copy("F"), tl.constant(XS), tl.Variable(XS)],
)
def test_input_as_people_give_it(given):
    assert_close(tl.vmap(lambda x: np.sum(x**2))(given), np.sum(XS**2, 1))


def test_dtypes_are_those_of_a_loop():
    x, n = tl.vmap(lambda x, n: (2.0 * x, n // 2))(np.ones(2, np.float32), np.arange(2, dtype="i2"))
    assert (x.dtype, n.dtype) == (np.float32, np.int16)


def test_an_empty_batch():
    def f(x):
        y = x.reshape(-1, 1).copy()
        y[1:][::-1] += np.convolve(x, [1.0, 2.0])[:2, None]
        return y @ y.T

    assert tl.vmap(f)(XS[:0]).shape == (0, 3, 3)
    assert tl.vmap(tl.grad(lambda x: f(x).sum()))(XS[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[np.argmax(x)] * np.any(x > 1) + np.count_nonzero(x > 0),
        lambda x: np.take_along_axis(x, np.argsort(-x), 0) + np.take(x, np.argmin(x)),
        lambda x: np.interp(x, [-1, 0, 2], W) + np.searchsorted([0, 1], x) + np.isclose(x, x[0]),
        lambda x: np.unique(x) + np.median(x) + np.linalg.matrix_rank(np.outer(x, x)),
        lambda x: x[[np.argmax(x), 0]],
        lambda x: tl.numpy.vectorize(lambda t: t * t if t > 0 else -t)(x),
        lambda x: np.polyfit([0.0, 1.0, 3.0], x, 1),
        lambda x: np.add.reduce((x > 0).astype(int)) * x,
    ],
)
def test_functions_that_look_at_values(f):
    assert_close(tl.vmap(f)(XS), looped(f, XS))
    assert_close(tl.vmap(tl.jacobian(f))(XS), looped(tl.jacobian(f), XS))
    total = tl.grad(lambda xs: tl.vmap(f)(xs).sum())
    assert_close(total(XS), looped(tl.grad(lambda x: f(x).sum()), XS))


@pytest.mark.parametrize(
    "write",
    [
        "y[y < 0] = 0",
        "y[y < 0] = x[0]",
        "y[x < 0] = x",
        "y[x < 0, 1] = 7",
        "y[:, x < 0] = x[2]",
        "y[1, x < 0] = 7",
        "y[..., x < 0] = 7",
        "y[np.argmax(x)] *= 2",
        "y[np.argmax(x)][0] = x[1]",
        "part = y[1:][np.argmin(x) % 2]; part *= part",
        "part = y[:, np.argmax(x)]; y *= 2; y[0] = part",
        "a, b = y[np.argmax(x)], y[np.argmax(abs(x))]; a[1:] = x[0]; y[2] += b",
        "np.putmask(y, y > 0, x)",
        "np.put(y, np.argmax(x), x[1])",
        "np.add(y, 1, out=y, where=x > 0)",
    ],
)
def test_writes_whose_place_differs_between_examples(write):
    def f(x):
        y = np.outer(x, W)
        row = y[1]
        exec(write, {"np": np, "x": x, "y": y})
        return y + row

    assert_close(tl.vmap(f)(XS), looped(f, XS))
    assert_close(tl.vmap(tl.jacobian(f))(XS), looped(tl.jacobian(f), XS))
    total = tl.grad(lambda xs: tl.vmap(f)(xs).sum())
    assert_close(total(XS), looped(tl.grad(lambda x: f(x).sum()), XS))


def test_an_element_that_was_read_survives_a_later_write():
    def f(x):
        x[0] = 1
        kept = x[1]
        x[1] = 2
        return kept

    assert_close(tl.vmap(f)(XS), XS[:, 1])


def test_a_shared_table_with_batched_indices():
    places = np.array([2, 0, 2])
    assert_close(tl.vmap(lambda table, i: table[i], (None, 0))(XS, places), XS[places])
    gradient = tl.grad(lambda table: np.sum(tl.vmap(lambda i: table[i])(places)))(W)
    assert gradient.tolist() == [1, 0, 2]


def test_nested_batches_close_over_each_other():
    distances = tl.vmap(lambda x: tl.vmap(lambda y: np.linalg.norm(x - y))(XS[:2]))(XS)
    assert_close(distances, np.linalg.norm(XS[:, None] - XS[:2], axis=-1))


def test_a_tape_inside_gives_each_example_its_gradient_and_one_outside_their_sum():
    w = tl.Variable(W)

    def gradient(x):
        with tl.GradientTape() as tape:
            y = np.sin(w @ x)
        return y, tape.gradient(y, w)

    with tl.GradientTape() as outer:
        ys, gradients = tl.vmap(gradient)(XS)
    assert_close(gradients, np.cos(XS @ W)[:, None] * XS)
    assert_close(outer.gradient(ys, w), np.cos(XS @ W) @ XS)


def test_a_pullback_can_be_mapped():
    _, pullback = tl.vjp(np.cumsum, W)
    assert_close(tl.vmap(pullback)(np.eye(3))[0], np.tri(3))


def test_zero_wins():
    slopes = tl.vmap(tl.grad(lambda x: np.where(x > 0, np.sqrt(abs(x)), 0)))(np.array([0.0, 4]))
    assert slopes.tolist() == [0, 0.25]


@tl.custom_gradient
def scaled_sine(w, x):
    # Three times the true gradient, to tell the rule from the body.
    y = np.sin(w @ x)
    return y, lambda g: (3 * g * np.cos(w @ x) * x, 3 * g * np.cos(w @ x) * w)


opaque_sine = tl.primitive(
    lambda w, x: math.sin(np.dot(w, x)),
    vjp=lambda g, y, w, x: [3 * as_float(g) * math.cos(as_float(w @ x)) * v for v in (x, w)],
    jvp=lambda t, y, w, x: 3 * math.cos(as_float(w @ x)) * as_float(x @ t[0] + w @ t[1]),
)
transparent_sine = tl.primitive(
    lambda w, x: math.sin(np.dot(w, x)),
    vjp=lambda g, y, w, x: [3 * float(g) * math.cos(w @ x) * v for v in (x, w)],
)
recomputed_sine = tl.recompute_grad(lambda w, x: 3 * np.sin(w @ x))


@pytest.mark.parametrize("f", [scaled_sine, opaque_sine, transparent_sine, recomputed_sine])
class TestCustomRules:
    slopes = 3 * np.cos(XS @ W)

    def test_derivatives_inside(self, f):
        by_w, by_x = tl.vmap(tl.grad(f, (0, 1)), (None, 0))(W, XS)
        assert_close(by_w, self.slopes[:, None] * XS)
        assert_close(by_x, np.outer(self.slopes, W))
        tangents = tl.vmap(lambda x: tl.jvp(lambda w: f(w, x), (W,), (x,))[1])(XS)
        assert_close(tangents, self.slopes * np.sum(XS**2, 1))

    @pytest.mark.parametrize("mode", ["forward", "reverse"])
    def test_derivatives_outside(self, f, mode):
        by_w, by_x = tl.jacobian(tl.vmap(f, (None, 0)), (0, 1), mode)(W, XS)
        assert_close(by_w, self.slopes[:, None] * XS)
        assert_close(by_x, np.diag(self.slopes)[..., None] * W)

    def test_second_derivatives(self, f):
        if f is opaque_sine:
            with pytest.raises(TypeError, match="to a Python number"):
                tl.vmap(tl.hessian(f), (None, 0))(W, XS)
            return
        expected = np.einsum("n,ni,nj->nij", -3 * np.sin(XS @ W), XS, XS)
        assert_close(tl.vmap(tl.hessian(f), (None, 0))(W, XS), expected)
        assert_close(tl.hessian(lambda w: tl.vmap(f, (None, 0))(w, XS).sum())(W), expected.sum(0))


def test_a_primitive_without_rules_runs_in_a_loop():
    f = tl.primitive(lambda x, n: {"power": math.fsum(x) ** n, "rank": np.argsort(x)})
    result = tl.vmap(f, (0, None))(XS, 2)
    assert_close(result["power"], XS.sum(1) ** 2)
    assert (result["rank"] == np.argsort(XS)).all()
    with pytest.raises(NoRuleError, match="no derivative rule"):
        tl.grad(lambda xs: tl.vmap(f, (0, None))(xs, 2)["power"].sum())(XS)


def test_a_capture_is_noticed_through_the_batch():
    def f(x):
        return tl.custom_gradient(lambda w: (w @ x, lambda g: g * x))(W)

    assert_close(tl.vmap(f)(XS), XS @ W)
    with pytest.raises(CaptureError, match="not among its arguments"):
        tl.grad(lambda xs: tl.vmap(f)(xs).sum())(XS)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("x if x[0] > 0 else -x", "branch on.*np.where"),
        ("max(x)", "branch on"),
        ("x[x > 0]", "another shape"),
        ("x[: np.argmax(x)]", "slice"),
        ("W[np.argmax(x)]", "Cannot convert"),
        ("math.sin(x[0])", "convert"),
        ("x.numpy()", r"\.numpy\(\)"),
        ("x[0].item()", r"\.item\(\)"),
        ("np.array([x, x])", "Cannot convert"),
        ("np.zeros(3).__setitem__(0, x[0])", "Cannot convert"),
        ("np.zeros(3).__iadd__(x)", "Cannot write"),
        ("np.copyto(np.zeros(3), x)", "Cannot write"),
        ("tl.Variable(W).assign(x)", "assign after"),
    ],
)
def test_what_needs_the_values_says_so(code, advice):
    with pytest.raises(ConversionError, match=advice) as caught:
        tl.vmap(eval(f"lambda x: {code}"))(XS)
    assert "vmap" in str(caught.value) and '"<string>", line 1' in str(caught.value)
    assert_close(tl.vmap(np.sin)(XS), np.sin(XS))


def test_shapes_that_differ_between_examples():
    with pytest.raises(ValueError, match=r"flatnonzero gave.*different shapes"):
        tl.vmap(lambda x: np.flatnonzero(x > 0))(XS)


def test_nothing_is_written_to_a_file_for_each_example(tmp_path):
    with pytest.raises(ConversionError, match="vmap has batched"):
        tl.vmap(lambda x: np.save(tmp_path / "x.npy", x))(XS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "code", ["x[0] @ x", "x @ np.ones(4)", "np.linalg.inv(x)", "x[0, 0]", "x.reshape(4, 3)"]
)
def test_the_batch_axis_never_passes_for_one_of_the_examples(code):
    f = eval(f"lambda x: {code}")
    with pytest.raises(Exception) as alone:
        f(W)
    with pytest.raises(alone.type):
        tl.vmap(f)(np.eye(3))


def test_printing_works():
    texts = []
    tl.vmap(lambda x: texts.extend([str(x), repr(x), f"{x:.2f}"]) or x)(np.array([1.5, 2.5]))
    assert all("2 examples: [1.5 2.5]" in text for text in texts)


@pytest.mark.parametrize("use", ["x + 1", "np.sum(x)", "x[0]", "float(x[0])", "x.T @ W", "x > 0"])
def test_an_example_that_escapes(use):
    kept = []
    tl.vmap(lambda x: kept.append(x) or x)(XS)
    with pytest.raises(StateError, match="after vmap returned"):
        eval(use, {"x": kept[0], "np": np, "W": W})


def test_another_thread_needs_the_context():
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(StateError, match="another thread"):
            tl.vmap(lambda x: pool.submit(np.sin, x).result())(XS)
        f = tl.vmap(lambda x: pool.submit(contextvars.copy_context().run, np.sin, x).result())
        assert_close(f(XS), np.sin(XS))


def test_a_recorder_outside_cannot_be_asked_about_an_example():
    w = tl.Variable(W)
    with tl.GradientTape(persistent=True) as tape, tl.ForwardAccumulator(w, W) as acc:
        for f in (tape.watch, lambda x: tape.gradient(w @ x, w), lambda x: acc.jvp(w @ x)):
            with pytest.raises(StateError, match="outside vmap"):
                tl.vmap(f)(XS)


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "args", "message"),
    [
        (0, 0, (XS, W), r"4 in args\[0\] and 3 in args\[1\]"),
        (0, 0, (XS, 2.0), r"args\[1\].*None in in_axes"),
        (2, 0, (XS, XS), "axis 2"),
        ((0,), 0, (XS, XS), "in_axes must mirror"),
        (None, 0, (XS, XS), "got none"),
        (0, None, (XS, XS), "differs between"),
        (0, 2, (XS, XS), "out_axes is 2"),
        ("0", 0, (XS, XS), "integers or None"),
    ],
)
def test_bad_axes(in_axes, out_axes, args, message):
    with pytest.raises(tl.errors.TapelibError, match=message):
        tl.vmap(np.add, in_axes, out_axes)(*args)


def test_check_numerics_looks_into_batches():
    xs = np.array([[1.0, 4.0], [0.0, 1.0]])
    f = tl.vmap(lambda x: np.sum(np.sqrt(x)))
    for run in (
        lambda: f(-xs),
        lambda: tl.grad(lambda xs: f(xs).sum())(xs),
        lambda: tl.jvp(f, (xs,), (xs + 1,)),
        lambda: tl.vmap(tl.grad(lambda x: np.sum(np.sqrt(x))))(xs),
        lambda: tl.jacobian(np.sqrt, mode="forward")(xs),
        lambda: tl.jacobian(np.sqrt, mode="reverse")(xs),
    ):
        with tl.debug.check_numerics(), pytest.raises(FloatingPointError, match="sqrt gave"):
            run()
    with tl.debug.check_numerics():
        assert_close(f(xs), [3, 1])


@pytest.mark.parametrize("wrap", [tl.vmap, lambda f: tl.function(tl.vmap(f))])
def test_the_imaginary_part_of_a_real_array_lies_as_numpys(wrap):
    def f(x):
        by_columns, strided = 1 + x.T.imag, 1 + x.T[::2].imag
        by_columns.ravel()[0] = strided.ravel()[0] = 5
        return by_columns.sum() + strided.sum()

    batch = np.ones((2, 3, 4))
    assert wrap(f)(batch).tolist() == [f(batch[0])] * 2


@pytest.mark.parametrize(
    "join", [np.stack, np.concatenate, lambda xs: np.vstack([xs[0], xs[1][:1]])]
)
@pytest.mark.parametrize("orders", ["CF", "FC", "FF"])
def test_joined_examples_lie_as_they_would_alone(join, orders):
    def f(a, b):
        return join([a.T, b.T]).ravel("K")

    a, b = (np.arange(12.0).reshape(2, 2, 3).copy(order) for order in orders)
    alone = [f(x.copy("K"), y.copy("K")) for x, y in zip(a, b, strict=True)]
    assert_close(tl.vmap(f)(a, b), alone)
