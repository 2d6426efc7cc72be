"""Whichever lists or arrays share a name on some path, a graph or a batch is right or refuses."""

import re

import numpy as np
from hypothesis import event, example, given, note
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from property_tests.support.python_programs import Program
from tapelib.errors import ConversionError, StateError

POINTS = np.array([[0.3, -0.4, 1.9], [-0.7, 1.2, -0.6], [2.5, 0.3, 0.1], [-0.2, -0.8, -0.4]])
lists = st.sampled_from(["a", "b", "c", "box['u']", "pair.left"])
numbers = st.sampled_from(["x[0]", "x[1]", "x[2]"])


def line(template, *parts):
    return st.tuples(*parts).map(lambda found: [template.format(*found)])


new_list = line("{} = [{}[1] / 2 + {}, 1.5]", lists, lists, numbers)
write = line("{}[0] = {}[0] / 2 + {}", lists, lists, numbers)
aliasing = st.one_of(
    line("{} = {}", lists, lists),
    line("{0}, {1} = {1}, {0}", lists, lists),
    line("{} = {} = [{}, 0.5]", lists, lists, numbers),
    line("box = {{'u': {}}}", lists),
    line("pair = Pair({})", lists),
    line("log.append({})", lists),
    line("log[-1][0] += {}", numbers),
)


def indented(blocks):
    return [f"    {text}" for block in blocks for text in block]


def compound(inner):
    def while_loop(bound, body):
        count = f"n{len(body)}"
        return [f"{count} = 0", f"while {count} < {bound}:", f"    {count} += 1", *body]

    body = st.lists(inner, min_size=1, max_size=3).map(indented)
    return st.one_of(
        st.builds(lambda x, yes: [f"if {x} > 0:", *yes], numbers, body),
        st.builds(lambda x, yes, no: [f"if {x} > 0:", *yes, "else:", *no], numbers, body, body),
        st.builds(lambda rounds: ["for _ in range(6):", *rounds], body),
        st.builds(while_loop, numbers, body),
    )


def programs(simple):
    return st.lists(st.recursive(simple, compound, max_leaves=4), min_size=1, max_size=4)


def with_arrays(text):
    return re.sub(r"(?<=[ (])\[([^ ][^=\n]*?, \d\.\d)\]", r"np.array([\1])", text)


def function_of(statements, are_arrays):
    start = [
        "a, b, c = [x[0], 1.0], [0.5, 2.0], [0.25, 3.0]",
        "box, pair, log = {'u': [x[0], 4.0]}, Pair([0.75, 5.0]), [ [x[2], 6.0]]",
    ]
    end = ["return np.array([a, b, c, box['u'], pair.left, log[0], log[-1]])"]
    head = [
        "import dataclasses, numpy as np",
        "Pair = dataclasses.make_dataclass('Pair', ['left'])",
    ]
    text = "\n".join([*head, "def main(x):", *indented([start, *statements, end]), ""])
    note(text := with_arrays(text) if are_arrays else text)
    return Program(text).imported().main


def results(f, is_batched):
    if is_batched:
        return tl.vmap(f)(POINTS)
    return list(map(tl.function(f).trace(POINTS[0]), POINTS))


@share(0.3, quick=0.3)
@given(programs(new_list | write | aliasing), st.booleans(), st.booleans())
@example(
    [["for _ in range(6):", "    if x[0] < 0:", "        b, a = a, c", "        c[0] += x[0]"]],
    False,
    False,
)
def test_right_or_refused(statements, are_arrays, is_batched):
    f = function_of(statements, are_arrays)
    try:
        found = results(f, is_batched)
    except (ConversionError, StateError):
        event("refused")
    else:
        np.testing.assert_allclose(found, list(map(f, POINTS)), 1e-12, 1e-12)
