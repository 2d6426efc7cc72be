"""`explain`, `summary` and `to_dot`."""

import shutil
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest

import tapelib as tl
from tapelib.debug import explain, summary, to_dot
from tapelib.errors import InvalidTypeError


@tl.custom_gradient
def withholding(x):
    return x + 1, lambda g: None


def paused(tape, x):
    with tape.stop_recording():
        return x * x


def after_reset(tape, x):
    y = x * x
    tape.reset()
    return y


def reset_and_watched(tape, x):
    y = after_reset(tape, x)
    tape.watch(x)
    return y


def many_copies_first(tape, x):
    for _ in range(100):
        (x + 1).numpy()
    return tl.stop_gradient(x)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda tape, x: x * x, "Connected"),
        (lambda tape, x: x, "Connected"),
        (
            lambda tape, x: tl.stop_gradient(x * 2) + 1,
            "from the source was dropped by tl.stop_grad",
        ),
        (lambda tape, x: tl.constant(x.numpy()), "of the source was dropped by .numpy()"),
        (lambda tape, x: tl.Variable(1.0) * (x + 1).numpy(), "dropped by .numpy()"),
        (lambda tape, x: tl.Variable(0.0).assign(x * 2) + 1, "dropped by Variable.assign"),
        (lambda tape, x: x.astype(int) * 1.5, "dropped by a cast to an integer"),
        (lambda tape, x: (x > 0) * 1.5, "a comparison"),
        (lambda tape, x: x > 0, "The target has the integer or boolean dtype bool"),
        (lambda tape, x: withholding(x) * 2, "returned None for its input: withholding"),
        (paused, "paused by stop_recording()"),
        (after_reset, "was reset, and so forgot the source"),
        (reset_and_watched, "reset after the target was computed"),
        (many_copies_first, "return tl.stop_gradient(x)"),
    ],
)
def test_explain_after_gradient(compute, words, persistent):
    x = tl.constant(2.0)
    with tl.GradientTape(persistent) as tape:
        tape.watch(x)
        y = compute(tape, x)
    gradient = tape.gradient(y, x)
    text = explain(tape, y, x)
    assert words in text
    assert text.startswith("Connected") == (gradient is not None)
    assert repr(text) == text


@pytest.mark.parametrize("consume", [False, True])
@pytest.mark.parametrize(
    ("source", "automatic", "words"),
    [
        (tl.constant(2.0), True, "never watched by this tape"),
        (tl.constant(2), True, "dtype int64"),
        (tl.Variable(2.0, trainable=False), True, "trainable=False"),
        (tl.Variable(2.0), False, "watch_accessed_variables=False"),
    ],
)
def test_explain_a_source_that_is_not_watched(source, automatic, words, consume):
    with tl.GradientTape(watch_accessed_variables=automatic) as tape:
        y = source * 1.5
    assert not consume or tape.gradient(y, source) is None
    assert words in explain(tape, y, source)


def test_explain_what_happened_in_the_wrong_order():
    x, u, w = tl.constant(2.0), tl.constant(1.0), tl.Variable(3.0)
    with tl.GradientTape() as tape:
        y = w * x * u
        tape.watch(x)
        later = y * 2
    tape.watch(u)
    assert "too late: the target already existed" in explain(tape, y, x)
    assert "watched late, after 2 recorded" in explain(tape, later, x)
    assert "too late: the `with` block had ended" in explain(tape, later, u)
    assert "computed after the target" in explain(tape, y, later)
    assert "outside the `with` block" in explain(tape, later + 1, w)
    assert "never been entered" in explain(tl.GradientTape(), y, w)


def test_explain_names_no_false_cause():
    a, b, c = (tl.Variable(1.0) for _ in range(3))
    with tl.GradientTape() as tape:
        b.numpy()
        y = a * tl.stop_gradient(a * 2) + withholding(c)
    assert "dropped by tl.stop_gradient" not in explain(tape, y, b)
    assert "only through ops with a custom rule" in explain(tape, y, c)
    assert tape.gradient(y, [b, c]) == [None, None]
    tape.watch(b)
    assert "Possible causes" in explain(tape, y, b)
    assert "may well be connected" in explain(tape, y, a)


def test_explain_nests_and_plain_values_without_changing_the_tape():
    x = tl.constant([1.0, 2.0])
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = x * 2
        view = y[:1]
        y[0] = x[1]
    before = dict(tape.tensor_tape)
    text = explain(tape, [view], {"x": x, "plain": [np.ones(2), np.ones(2)]})
    assert "source['x']:\nConnected" in text
    assert "source['plain'][0], source['plain'][1]:\nThe source is a ndarray" in text
    assert "not a Tensor" in explain(tape, 1.0, x)
    assert "target is None" in explain(tape, None, x)
    assert dict(tape.tensor_tape) == before
    assert tape.gradient(view, x).tolist() == [0, 1]
    with pytest.raises(InvalidTypeError, match="GradientTape"):
        explain(y, x, tape)


def test_notes_are_bounded_and_keep_nothing_alive(no_cycle_collector):
    w = tl.Variable([1.0])
    with tl.GradientTape() as tape:
        for _ in range(50):
            y = np.exp(w)
            y.numpy()
        saved = weakref.ref(y._value)
        del y
    assert saved() is None and not tape.op_tape
    assert len(tape._tape.events.cuts[".numpy()"]) < 50


def test_summary_counts_each_buffer_once():
    x = tl.constant(np.ones(1000))
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = np.exp(x)
        z = np.sin(y[:10]) ** 2 + np.sin(y[10:20])
    found = summary(tape)
    assert found.counts == {"exp": 1, "power": 1, "getitem": 2, "sin": 2, "add": 1}
    assert (found.ops, found.nbytes, found.bytes_by_op["sin"]) == (7, 8080, 0)
    assert str(found).splitlines()[-1].split() == ["total", "7", "8,080"]
    tape.gradient(z, x)
    assert "consumed" in str(summary(tape)) and "consumed" in to_dot(tape)


def test_summary_includes_what_a_custom_rule_captured():
    @tl.custom_gradient
    def scaled(x):
        scale = np.arange(1000.0)
        return x * 2, lambda g: g * scale[2]

    with tl.debug.check_numerics(), tl.GradientTape() as tape:
        y = scaled(tl.Variable(1.0))
    assert summary(tape).bytes_by_op["scaled"] == 1000 * y.itemsize


NAME = 'a"]; x -> y <b>&lt;\\N'


def named_tape():
    w = tl.Variable(1.0, name=NAME)
    with tl.GradientTape() as tape:
        [y] = tl.record_operation(NAME, [1.0], [w * w], lambda g: [g])
    return tape, y


def test_dot_has_an_edge_for_each_use_and_is_text_without_graphviz(monkeypatch):
    tape, _ = named_tape()
    dot = to_dot(tape)
    assert (dot.count('"0" -> "1"'), dot.count('"1" -> "2"')) == (2, 1)
    assert dot.count(r'label="a\"]; x -> y <b>&amp;lt;\\N\nfloat64 scalar"') == 2
    monkeypatch.setenv("PATH", "")
    assert dot._repr_svg_() is None and repr(dot) == dot.strip()


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_names_stay_text_in_the_picture():
    tape, _ = named_tape()
    picture = ElementTree.fromstring(to_dot(tape)._repr_svg_())
    assert [node.text for node in picture.findall(".//{*}text")].count(NAME) == 2


def test_a_long_tape_is_not_drawn(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr("subprocess.run", None)
    y = w = tl.Variable(1.0)
    with tl.GradientTape() as tape:
        for _ in range(2000):
            y = np.sin(y)
    dot = to_dot(tape)
    assert dot.count("->") == summary(tape).ops == 2000
    assert dot._repr_svg_() is None and len(repr(dot).splitlines()) < 100
    assert explain(tape, y, w).startswith("Connected")
