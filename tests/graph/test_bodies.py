"""What a traced or batched body cannot repeat is refused, and the rest agrees with eager mode."""

import math
import random

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import tapelib as tl
from tapelib.errors import InvalidValueError, StateError
from tests.support.numerical import assert_close

X = np.array([1.0, 2.0, 3.0])


@pytest.fixture(params=[False, True], ids=["numpy", "native"])
def traced(request):
    return lambda f: tl.function(f, jit_compile=request.param)


class TestPythonIntegers:
    @pytest.mark.parametrize(
        ("grow", "most_steps"),
        [
            (lambda k, n: n * (k + 1), 20),
            (lambda k, n: n + n, 62),
            (lambda k, n: -n - n, 62),
            (lambda k, n: 3**k, 40),
            (lambda k, n: 1 << k, 63),
        ],
    )
    def test_they_never_wrap_round(self, traced, grow, most_steps):
        def f(steps):
            return tl.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, grow(*s)), (0, 1))[1]

        assert traced(f)(np.int64(most_steps)) == f(most_steps)
        with pytest.raises(OverflowError, match="Start it as a float"):
            traced(f)(np.int64(most_steps + 1))

    def test_a_series_with_factorials(self, traced, tmp_path):
        def exp(x):
            def body(state):
                k, factorial, total = state
                return k + 1, factorial * k, total + x**k / (factorial * k)

            return tl.while_loop(lambda state: state[0] < 20, body, (1, 1, 1.0))[2]

        assert_close(traced(tl.grad(exp))(0.5), math.exp(0.5))
        assert_close(traced(tl.vmap(exp))(X / 4), np.exp(X / 4))
        tl.function(exp).trace(0.5).save(tmp_path / "exp")
        assert_close(tl.graph.load(tmp_path / "exp")(0.25), math.exp(0.25))
        assert "Through NumPy: none" in tl.function(exp, jit_compile=True).trace(0.5).report()

    def test_comparisons_of_a_counter_add_up_as_pythons(self, traced):
        def f(x):
            return tl.scan(lambda i, _: (i + 1, x * (((i > 0) & (i < 3)) + (i > 1))), 0, length=4)

        assert traced(f)(1.0)[1].tolist() == [0, 1, 2, 1]

    def test_numpys_integers_wrap_as_they_do_in_numpy(self, traced):
        last = traced(lambda n: tl.scan(lambda n, _: (n + n, None), n, length=64)[0])
        assert last(np.uint64(1)) == 0


class TestRandomNumbers:
    @pytest.mark.parametrize(
        "step_with",
        [
            lambda rng: lambda x, _: (x + rng.normal(), x),
            lambda rng: lambda x, _, draw=rng.normal: (x + draw(), x),
            lambda rng: lambda x, _: (x + np.random.normal(), x),  # noqa: NPY002
            lambda rng: lambda x, _: (x + random.random(), x),
            lambda rng: lambda x, _: (x + scipy.stats.norm.rvs(), x),
        ],
    )
    def test_a_traced_loop_cannot_draw(self, step_with):
        step = step_with(np.random.default_rng(0))
        with pytest.raises(StateError, match="draws random numbers"):
            tl.function(lambda x: tl.scan(step, x, length=4))(0.0)

    def test_it_can_use_those_drawn_beforehand(self):
        def walk(x):
            rng = np.random.default_rng(0)
            return tl.scan(lambda x, noise: (x + noise, x), x, rng.normal(size=4))[0]

        assert_close(tl.function(walk)(0.0), np.random.default_rng(0).normal(size=4).sum())

    def test_a_primitive_draws_in_each_step(self):
        rng = np.random.default_rng(0)
        noisy = tl.primitive(lambda x: x + rng.normal())
        path = tl.function(lambda x: tl.scan(lambda x, _: (noisy(x), x), x, length=4)[1])(0.0)
        assert len(set(np.diff(path).round(9))) == 3


@pytest.mark.parametrize("make", [lambda x: np.ones(1), lambda x: x * np.ones(1)])
@pytest.mark.parametrize(
    "control",
    [
        lambda x, body: tl.cond(x < 0, body, np.positive, x),
        lambda x, body: tl.while_loop(lambda y: y < 2, body, x),
    ],
)
def test_a_batched_body_cannot_write_to_what_it_closes_over(make, control):
    def f(x):
        w = make(x)

        def body(y):
            w[0] = 5
            return y + 1

        return control(x, body) * w[0]

    with pytest.raises(StateError, match="closes over"):
        tl.vmap(f)(X)


def test_the_result_of_cond_is_a_copy_in_every_mode(traced):
    def f(x):
        y = tl.cond(x[0] > 0, lambda: x, lambda: 2 * x)
        y *= 3
        return np.sum(x * x)

    assert f(X.copy()) == traced(f)(X) == tl.vmap(f)(X[None])[0] == 14
    assert_close(tl.grad(f)(X), 2 * X)


def test_a_singular_constant_raises_only_in_the_branch_taken(traced):
    def f(x):
        singular = np.zeros((3, 3))
        return tl.cond(x[0] < 0, lambda: np.sum(np.linalg.solve(singular, x) ** 2), lambda: x @ x)

    hessian = traced(tl.hessian(f))
    assert_close(hessian(X), 2 * np.eye(3))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        hessian(-X)


class TestIndicesThatAreHidden:
    GROUPS = np.array([[0, 0, 1], [1, 0, 1]])

    @pytest.mark.parametrize("ufunc", [np.maximum, np.minimum, np.multiply])
    def test_at(self, traced, ufunc):
        def by_group(x, groups):
            out = np.full(2, 1.5, like=x)
            ufunc.at(out, groups, x)
            return out

        values = [by_group(X, groups) for groups in self.GROUPS]
        slopes = [
            (by_group(X + 1e-6, groups) - by_group(X, groups)) / 1e-6 for groups in self.GROUPS
        ]
        pushed = traced(lambda x, groups: tl.jvp(lambda x: by_group(x, groups), (x,), (x**0,)))
        assert_close(
            [pushed(X, groups) for groups in self.GROUPS], [*zip(values, slopes, strict=True)], 1e-5
        )
        assert_close(tl.vmap(by_group)(np.stack([X, X]), self.GROUPS), values)

    def test_counting_with_at(self, traced):
        def count(groups, make):
            counts = make([0, 0])
            np.add.at(counts, groups, 1)
            return counts

        for make in (tl.constant, np.array):
            assert traced(count)(self.GROUPS[1], make).tolist() == [1, 2]

    def test_bincount_of_a_given_length(self, traced):
        totals = traced(lambda groups, x: np.bincount(groups, x, minlength=2))
        assert [totals(groups, X).tolist() for groups in self.GROUPS] == [[3, 3], [2, 4]]
        with pytest.raises(InvalidValueError, match="cannot depend on the data"):
            totals(np.array([0, 1, 2]), X)


def test_a_traced_level_leaves_a_quantile_in_numpys_dtype():
    x = X.astype(np.float32)
    assert tl.function(np.quantile)(x, 0.25).dtype == np.quantile(x, 0.25).dtype
