"""What a journal must assume of a call that is not followed: that it reads all it can reach."""

import contextlib
import contextvars
import functools
import os
import types
from typing import Any

from tapelib.following.copies import Origin
from tapelib.following.reachable import names_in
from tapelib.following.state.journal import Journal
from tapelib.following.state.places import UNBOUND
from tapelib.plumbing import nest
from tapelib.plumbing.frames import calling_frame

# These modules, and a library's functions of these names, ask the world, which no guard can see.
_WORLDLY = frozenset(
    """
    _io _random _socket _sqlite3 _uuid genericpath glob h5py io mmap nt posix queue secrets socket
    subprocess time urllib uuid
    """.split()  # noqa: SIM905
)
_ASKING = frozenset(
    """
    exists fromfile genfromtxt input load loadtxt now open read_bytes read_csv read_text today
    utcnow
    """.split()  # noqa: SIM905
)
# Those of their functions that only tell the world something, or have nothing to do with it.
_IDLE = frozenset(
    {"BytesIO", "StringIO", "flush", "fspath", "getvalue", "sleep", "write", "writelines"}
)


def report_call(journal: Journal, function: Any, args: Any, kwargs: Any, origin: Origin) -> None:
    name, instance = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or type(instance).__module__
    is_worldly = module.partition(".")[0] in _WORLDLY
    if origin is Origin.MESSENGER or function is print or (is_worldly and name in _IDLE):
        return
    if origin is Origin.OWN:
        # It follows the functions among them, and takes the nests apart.
        journal.look_into_nest((args, kwargs))
        for leaf in nest.leaves((args, kwargs)):
            if hasattr(type(leaf), "__array__"):
                journal.use(leaf)
    elif isinstance(instance, contextvars.ContextVar):
        # The first use finds what it held before. If the function leaves another value, that shows.
        if journal.root().is_outside(instance) and journal.root().is_new(instance, "variable"):
            journal.ask(functools.partial(_value_of, instance))
    elif function is os.getenv or (args and args[0] is os.environ and name == "get"):
        journal.ask(functools.partial(function, *args, **kwargs))
    elif function is vars and args:
        journal.open(args[0])
    elif function is globals:
        journal.know_globals(calling_frame().f_globals)
    elif (function is eval or function is exec) and args:
        _report_evaluation(journal, *args)
    elif is_worldly or (name in _ASKING and origin is not Origin.ANYBODYS):
        journal.ask_world(f"calls {name}, which may give something else")
    else:
        journal.use((function, args, kwargs))
        is_python = type(function) is types.FunctionType
        if is_python and (origin is not Origin.NUMERICAL or module.startswith("scipy")):
            journal.expose_global_generators()


def _report_evaluation(
    journal: Journal, source: Any, names: Any = None, others: Any = None
) -> None:
    if names is None:
        frame = calling_frame()
        names, others = frame.f_globals, dict(frame.f_locals)
        journal.know_globals(names)
    with contextlib.suppress(SyntaxError):
        is_code = isinstance(source, types.CodeType)
        for name in names_in(source if is_code else compile(source.strip(), "", "exec")):
            for space in filter(dict.__instancecheck__, (names, others)):
                journal.read_item(space, name)
                journal.use(space.get(name))


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return UNBOUND
