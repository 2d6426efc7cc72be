"""A step's gradient costs what the step does, whatever its arrays hold. The work is counted."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.graph.control import control_ops, scan_op, stack
from tapelib.native import program
from tapelib.native.loop_ir import statements
from tapelib.ops.arrays import indexing
from tests.support.indexing_loops import LOOPS
from tests.support.numerical import assert_close, directional_derivative

TRANSFORMS = {
    "grad": tl.grad,
    "vmap": lambda f: lambda x: tl.vmap(tl.grad(f))(np.stack([x, x[::-1]]))[0],
    "hvp": lambda f: lambda x: tl.jvp(tl.grad(f), [x], [np.cos(x)])[1],
}


def points(n):
    return np.random.default_rng(0).uniform(0.1, 1, n)


def largest_step(block):
    """The most work in one statement of any innermost loop."""
    loops = [
        x
        for x in statements.all_statements(block)
        if isinstance(x, statements.For | statements.While)
    ]
    inside = [
        [x for part in loop.blocks for x in statements.all_statements(part)] for loop in loops
    ]
    # One round of the loop over a batch is a whole example.
    steps = [xs for loop, xs in zip(loops, inside, strict=True) if getattr(loop, "count", 3) > 2]
    return max(x.work for xs in steps for x in xs if not x.blocks)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("f", LOOPS)
def test_in_machine_code(f, transform, monkeypatch):
    found, report_on = [], program.report_on
    monkeypatch.setattr(
        program, "report_on", lambda x: found.append(largest_step(x)) or report_on(x)
    )
    for n in (100, 10_000):
        tl.function(transform(f), jit_compile=True).trace(points(n)).report()
    assert found[0] == found[1]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("f", LOOPS[:4])
def test_through_numpy(f, transform, monkeypatch):
    copied, target, owning = [], indexing._target, control_ops.owning

    def counted_target(x, window, donate):
        copied.append(0 if donate else x.size)
        return target(x, window, donate)

    def counted_owning(state, owned, donated):
        copied.extend(state[place].size for place in owned if place not in donated)
        return owning(state, owned, donated)

    x = points(400)
    traced = tl.function(transform(f))
    traced(x)
    monkeypatch.setattr(indexing, "_target", counted_target)
    for module in (control_ops, scan_op):
        monkeypatch.setattr(module, "owning", counted_owning)
    traced(x)
    assert len(copied) > 100
    assert sum(copied) < 30 * x.size


@pytest.mark.parametrize("budget", [stack.BUDGET, 300, 0])
@pytest.mark.parametrize("back_end", ["numpy", "llvm"])
@pytest.mark.parametrize("f", LOOPS)
def test_within_and_past_the_budget_the_gradient_is_right(f, back_end, budget, monkeypatch):
    monkeypatch.setattr(stack, "BUDGET", budget)
    x = points(25)
    gradient = tl.function(tl.grad(f), back_end=back_end)
    [slope] = directional_derivative(lambda x: [f(x)], [x], [np.cos(x)], 1e-5)
    assert_close([gradient(x) @ np.cos(x), gradient(x) @ np.cos(x)], [slope, slope], 1e-7)
