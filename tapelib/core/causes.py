"""Reading from the stack why a tensor has met code that needs plain values, and what to do."""

import ast
import inspect
import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.overrides import FUNCTIONS, OPERATIONS, load_versions_for
from tapelib.errors import ConversionError, TapelibError
from tapelib.plumbing.frames import UNFOLLOWED, is_followed, is_tapelibs
from tapelib.plumbing.sites import Site, public_name, sites

_MAYBE = "A Tensor in place of an ndarray may be the cause:"
# As in "argument 1 must be numpy.ndarray, not Tensor".
_NOT_AN_ARRAY = r"(?=.*(?<!torch\.)\bTensor\b).*(ndarray|buffer|bytes-like)"
_BAD_CALL = "keyword argument|positional argument|required argument|not callable"


class _Calls(NamedTuple):
    """Those that led here since tapelib last called other code, innermost first."""

    # Inside the library function that has no rule. Compiled code has none.
    library: list[Site]
    # The rest. There are none if a transform was given the library's function itself.
    callers: list[Site]


def cause_and_remedy(otherwise: str) -> str:
    """Why the running code needs a plain value, the one thing to do, and the user's line.

    `otherwise` is the remedy for followed code that needs it for no call.
    """
    return _explained(sites(), otherwise)


def lacking_rule(name: str) -> str:
    """The remedy for a function that is known to have no rule, and the user's line."""
    stack = sites()
    return f"{_give_rule(name, stack)}\n  {_users_site(stack).line}"


def is_writing_to_integers() -> bool:
    """Whether the running code is at `a[i] = ...`, for a plain `a` of integers or booleans."""
    site = next((site for site in sites() if not _is_ours(site)), None)
    if site is None or not isinstance(node := site.expression(), ast.Subscript):
        return False
    target = site.value_of(node.value)
    return isinstance(target, np.ndarray) and target.dtype.kind in "biu"


def surface_refusal(error: BaseException | None) -> None:
    """Raise the refusal that `error` hides or amounts to. If it only might, say so in a note."""
    if not isinstance(error, Exception) or isinstance(error, TapelibError):
        return
    if isinstance(error.__cause__, ConversionError) and type(error) in (ValueError, SystemError):
        # For `a[i] = t`, NumPy replaces ours with "setting an array element with a sequence".
        raise error.__cause__.with_traceback(error.__traceback__) from None
    if any(note.startswith(_MAYBE) for note in getattr(error, "__notes__", ())):
        return
    if isinstance(error.__context__, ConversionError):
        error.add_note(f"{_MAYBE} {error.__context__}")
        return
    # SciPy's root finders raise a RuntimeError for a bound that is no float.
    is_about_kinds = isinstance(error, (TypeError, ValueError, AttributeError)) or (
        str(error) == "Unable to parse arguments"
    )
    if not is_about_kinds or re.search(_BAD_CALL, str(error)):
        return
    if not _needs_real_arrays(stack := sites(error.__traceback__)):
        return
    tensors = _tensors_given(stack)
    # Followed code would have passed ndarrays in place of untracked tensors.
    cause = _explained(stack, "", following_helps=not any(x._key for x in tensors))
    if type(error) is TypeError and re.match(_NOT_AN_ARRAY, str(error)):
        refusal = ConversionError(f"Cannot pass a Tensor for an ndarray: {cause}")
        raise refusal.with_traceback(error.__traceback__) from error
    if tensors and getattr(stack[0].callee(), "__module__", None) != "builtins":
        error.add_note(f"{_MAYBE} {cause}")


def _needs_real_arrays(stack: list[Site]) -> bool:
    """Whether an error with this stack comes from code that knows nothing of tensors."""
    site = next((site for site in stack if not _is_passing_on(site)), stack[0])
    if _is_ours(site):
        return site is not stack[0] and _given_to_transform(stack) is not None
    if _is_numerical(site) and not _is_followed(site):
        return True
    callee = site.callee()
    load_versions_for(str(getattr(callee, "__module__", None)))
    takes_tensors = isinstance(callee, np.ufunc) or any(callee is known for known in FUNCTIONS)
    return not takes_tensors and site.callee_name() is not None


def _explained(stack: list[Site], otherwise: str, following_helps: bool = False) -> str:
    return f"{_explanation(stack, otherwise, following_helps)}\n  {_users_site(stack).line}"


def _explanation(stack: list[Site], otherwise: str, following_helps: bool) -> str:
    if name := _given_to_transform(stack):
        return f"{name} has no rule. {_give_rule(name, stack)}"
    library, callers = _calls(stack)
    unfollowed = list(itertools.takewhile(lambda site: not _is_followed(site), callers))
    for site in reversed(unfollowed):
        if reason := UNFOLLOWED.get(site.frame.f_code):
            return f"{site.own_name()} {reason}, so tapelib cannot follow it. {_cure(reason)}"
    name = _name_of(library[-1], stack) if library else None
    if callers and not library:
        name = callers[0].callee_name()
    if unfollowed and (following_helps or OPERATIONS.is_worth_following(callers[0].callee())):
        what = f"{name} is called from" if name else "this is"
        return (
            f"{what} code that tapelib does not follow. Put the computation in a function f, and "
            "call tl.follow(f)."
        )
    if name:
        is_python = library or hasattr(inspect.unwrap(callers[0].callee()), "__code__")
        kind = "has no rule" if is_python else "is compiled code, and has no rule"
        return f"{name} {kind}. {_give_rule(name, stack)}"
    return f"this line needs its plain value. {otherwise}"


def _cure(reason: str) -> str:
    if "edited" in reason:
        return "Reload its module, or start Python again."
    return "Define it in a file." if "source" in reason else "Give it a rule with tl.primitive."


def _give_rule(name: str, stack: list[Site]) -> str:
    """The user can wrap only what the user's own code calls."""
    inside = [site for site in stack[: stack.index(_users_site(stack))] if not _is_ours(site)]
    if inside and (outermost := _name_of(inside[-1], stack)) != name:
        return f"Give one to {outermost}, which calls it, with tl.primitive."
    return "Give it one with tl.primitive."


def _given_to_transform(stack: list[Site]) -> str | None:
    """The name of a routine that no line of the user's calls, as in `tl.grad(routine)`."""
    for site in itertools.takewhile(_is_ours, stack):
        if site.frame.f_code.co_name == "run_followed":
            function = site.frame.f_locals["function"]
            return public_name(function) or getattr(function, "__name__", None)
    return None


def _calls(stack: list[Site]) -> _Calls:
    outside = (site for site in itertools.dropwhile(_is_ours, stack) if not _is_passing_on(site))
    run = list(itertools.takewhile(lambda site: not _is_ours(site), outside))
    # What a library calls, such as an integrand, is not followed either.
    below = list(itertools.takewhile(lambda s: _is_numerical(s) or not _is_followed(s), run))
    # Followed code may also have called a library that tapelib leaves alone.
    is_left_alone = len(below) < len(run)
    ends = [
        position + 1
        for position, site in enumerate(below)
        if _is_numerical(site) or (is_left_alone and _is_library_with_source(site))
    ]
    end = max(ends, default=0)
    return _Calls(run[:end], run[end:])


def _tensors_given(stack: list[Site]) -> list[Any]:
    """Those among the arguments of the call that failed, as far as they can still be seen."""
    calls = _calls(stack)
    values = [value for site in calls.library for value in site.frame.f_locals.values()]
    if _is_passing_on(stack[0]):
        values += stack[0].frame.f_locals.get("args", ())
    if calls.callers and isinstance(node := calls.callers[0].expression(), ast.Call):
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        values += map(calls.callers[0].value_of, arguments)
    return [value for value in values if hasattr(type(value), "_watched_as")]


def _users_site(stack: list[Site]) -> Site:
    """The innermost one that the user can change, or else the innermost outside tapelib."""
    others = [site for site in stack if not _is_ours(site)] or stack
    return next((site for site in others if not site.is_installed), others[0])


def _name_of(site: Site, stack: list[Site]) -> str:
    """The caller knows it better than the frame does, which may be a decorator's."""
    outer = stack[stack.index(site) + 1 :]
    callers = [other for other in outer if not _is_passing_on(other)]
    if not callers or _is_ours(callers[0]):
        given = _given_to_transform(list(itertools.takewhile(_is_passing_on, outer)))
        return given if given and _is_numerical(site) else site.own_name()
    return callers[0].callee_name() or callers[0].operation() or site.own_name()


def _is_numerical(site: Site) -> bool:
    """Whether it is in NumPy or SciPy, whose inner functions mean nothing to the user."""
    return site.package in ("numpy", "scipy")


def _is_library_with_source(site: Site) -> bool:
    return site.is_installed and site.frame.f_code not in UNFOLLOWED


def _is_followed(site: Site) -> bool:
    return is_followed(site.frame.f_code)


def _is_ours(site: Site) -> bool:
    return is_tapelibs(site.frame.f_code)


def _is_passing_on(site: Site) -> bool:
    """Whether it only stands between followed code and what that calls."""
    return site.frame.f_globals.get("__package__") == "tapelib.following"
