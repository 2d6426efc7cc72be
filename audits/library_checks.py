"""Holding one call's value to the plain call, and both its derivatives to finite differences."""

import copy
import traceback

import numpy as np
from library_calls import TooSlow, inputs_of, prepared, time_limit

import tapelib as tl

STEPS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
MOST_DIRECTIONS = 8
# A difference counts if the next smaller step confirms it to the first of these. A derivative is
# right if it is within the second.
SETTLED, RIGHT = 1e-6, 1e-4


def flat(outputs):
    parts = [np.ravel(np.asarray(y, complex)) for y in outputs]
    return np.concatenate([[], *(p.real for p in parts), *(p.imag for p in parts)])


def plain(call, inputs):
    return flat(prepared(call)(copy.deepcopy(inputs)))


def moved(inputs, direction, step):
    pairs = zip(inputs, direction, strict=True)
    return [
        np.asarray(x + step * v, x.dtype) if type(x) is np.ndarray else type(x)(x + step * v)
        for x, v in pairs
    ]


def random_move(x, draw):
    """In proportion to each element."""
    move = draw.uniform(0.5, 1, np.shape(x)) * draw.choice([-1, 1], np.shape(x))
    move = move * np.exp(1j * draw.uniform(0, 6, np.shape(x))) if np.iscomplexobj(x) else move
    return np.asarray(move * np.where(x == 0, np.max(np.abs(x)) or 1, np.abs(x)), np.result_type(x))


def directions(inputs, draw):
    """One for each input, or for each of several groups of them."""
    for group in range(min(len(inputs), MOST_DIRECTIONS)):
        yield [
            random_move(x, draw) * (place % MOST_DIRECTIONS == group)
            for place, x in enumerate(inputs)
        ]


def differences(call, inputs, direction, value, claimed):
    """The slope of each output with its margin, or NaN where there is a kink, a jump or noise.

    Where that is not the one `claimed`, smaller steps are tried too: a table may have close knots.
    """
    slope, margin = np.full((2, len(value)), np.nan)
    before, has_moved = None, False
    for step in STEPS:
        try:
            ahead, behind = (plain(call, moved(inputs, direction, s)) for s in (step, -step))
            central, bend = (ahead - behind) / (2 * step), abs(ahead + behind - 2 * value) / step
        except Exception:
            before = None
            continue
        if before is not None:
            noise = 1e-15 * np.maximum(abs(value), 1e-3 * np.nanmax(abs(value))) / step
            gap = SETTLED * abs(central) + noise
            # At a kink the two sides disagree by as much at each step.
            is_smooth = bend <= 0.3 * before[1] + gap
            # A small step can vanish in a sum with something large.
            is_absorbed = has_moved & (central == 0)
            is_open = np.isnan(slope) | ((abs(claimed - slope) > margin) & (gap < margin / 10))
            is_new = is_open & is_smooth & ~is_absorbed & (abs(central - before[0]) <= gap)
            slope[is_new], margin[is_new] = central[is_new], (RIGHT / SETTLED * gap)[is_new]
        if (abs(claimed - slope) <= margin)[np.isfinite(value)].all():
            break
        before, has_moved = (central, bend), has_moved | (central != 0)
    return slope, margin


def _is_same(found, value):
    size = 1e-9 * np.max(abs(value), initial=0, where=np.isfinite(value))
    return found.shape == value.shape and np.allclose(found, value, 1e-7, size, equal_nan=True)


def _finite_outputs(call, masks):
    """The function to differentiate. Nobody would go on with an output that is NaN."""
    run = prepared(call)

    def function(inputs):
        pairs = zip(run(inputs), masks, strict=True)
        return [y * 1.0 if mask.all() else np.where(mask, y, 0.0) for y, mask in pairs]

    return function


def compare(call, inputs):
    draw, value = np.random.default_rng(0), plain(call, inputs)
    if not np.array_equal(value, plain(call, inputs), equal_nan=True):
        return "not checkable", "it is random"
    masks = list(map(np.isfinite, prepared(call)(copy.deepcopy(inputs))))
    outputs, pullback = tl.vjp(_finite_outputs(call, masks), copy.deepcopy(inputs))
    if not _is_same(found := flat(outputs), np.nan_to_num(value, posinf=0, neginf=0)):
        as_numpys = plain(call, [np.asarray(x)[()] if np.isscalar(x) else x for x in inputs])
        lost = np.isnan(as_numpys) & np.isfinite(value)
        if lost.any() and np.array_equal(np.isnan(found), lost):
            return "differs", "NaN, as for float64 arguments, where Python's floats turn complex"
        return "wrong", f"the value is {found[:4]}, not {value[:4]}"

    checked = 0
    exists = flat([np.full(np.shape(y), 1 + 1j * np.iscomplexobj(y)) for y in outputs]) > 0
    for direction in directions(inputs, draw):
        function = _finite_outputs(call, masks)
        tangents = flat(tl.jvp(function, (copy.deepcopy(inputs),), (direction,))[1])
        slope, margin = differences(call, inputs, direction, value, tangents)
        if not (known := np.isfinite(slope) & exists).any():
            continue
        if (off := known & ~(abs(tangents - slope) <= margin)).any():
            return "wrong", f"forward mode gives {tangents[off][:4]}, not {slope[off][:4]}"
        # So that each output counts alike.
        weights = draw.uniform(0.5, 1, len(slope)) / np.clip(margin, 1e-100, 1e100)
        weights = np.where(known & (margin > 0), weights, 0)
        [gradient] = pullback(_like(outputs, weights))
        pairs = [(g, v) for g, v in zip(gradient, direction, strict=True) if np.any(v)]
        backward = sum(np.vdot(g, v).real for g, v in pairs)
        expected, allowed = (np.sum(weights[known] * x[known]) for x in (slope, margin))
        if not abs(backward - expected) <= allowed:
            return "wrong", f"reverse mode gives {backward}, not {expected}"
        checked += np.any(abs(slope) > margin)
    return ("right", "") if checked else ("not checkable", "flat, or a kink or noise")


def _like(outputs, weights):
    """The inverse of `flat`."""
    real, imaginary = np.split(weights, 2)
    parts = np.split(real + 1j * imaginary, np.cumsum([np.size(y) for y in outputs])[:-1])
    return [
        (part if np.iscomplexobj(y) else part.real).reshape(np.shape(y)).astype(np.result_type(y))
        for y, part in zip(outputs, parts, strict=True)
    ]


def judge(call, show=False):
    """A verdict, and its reason."""
    inputs = inputs_of(call)
    try:
        with time_limit(60):
            verdict, reason = compare(call, inputs)
            return (verdict, reason) if verdict != "wrong" else _nearby(call, inputs, reason)
    except TooSlow:
        return "too slow", ""
    except Exception as error:
        if show:
            traceback.print_exc()
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        reason = " ".join([*getattr(error, "__notes__", ()), reason])
        if not isinstance(error, tl.errors.TapelibError) and "has no rule" not in reason:
            return "other error", reason
        is_compiled = isinstance(error, tl.errors.NoRuleError) or "has no rule" in reason
        return "no rule" if is_compiled else "refused", reason


def _nearby(call, inputs, reason):
    """An example may sit on a special case, such as `if x == 0`, which has a slope of its own."""
    draw = np.random.default_rng(1)
    nearby = moved(inputs, [random_move(x, draw) for x in inputs], 1e-3)
    try:
        plain(call, nearby)
    except Exception:
        return "wrong", reason
    is_right = "value" not in reason and compare(call, nearby)[0] == "right"
    return "special case" if is_right else "wrong", reason
