"""What the reference lists is what `data/public_names.txt` pins, and all of it is documented.

Programs rely on each line of that file: add lines, and arguments with defaults, but change none.
"""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")

MODULES = list(map(importlib.import_module, re.findall(r"automodule:: (\S+)", REFERENCE)))
EXPORTED = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
HANDED_OUT = {
    pkgutil.resolve_name(path): excluded.split(", ")
    for path, excluded in re.findall(r"autoclass:: (\S+)\(\)\n(?: +:exclude\S+ (.*))?", REFERENCE)
}
MADE_BY_TAPELIB = {"Flag", "Graph", "Operation", "Program", *[c.__name__ for c in HANDED_OUT]}
PROTOCOLS = {"__call__", "__enter__", "__array_namespace__", "__dlpack__"}


class Text(str):
    """A default that a signature shows without quotes."""

    __repr__ = str.__str__


def arguments(function):
    """The signature without annotations, which may get better, and print as Python pleases."""
    parameters = [
        p.replace(annotation=p.empty, default=Text(p.default.__name__))
        if isinstance(p.default, type) and p.default is not p.empty
        else p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def public_bases(cls):
    def is_public(base):
        return base in EXPORTED.values() or not base.__module__.startswith("tapelib")

    return [base for base in cls.__bases__ if is_public(base) and base.__name__ != "Generic"]


def members(cls):
    """The public methods and attributes, those of instances too, that no public base has."""
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("tapelib"):
            for node in ast.walk(ast.parse(inspect.getsource(owner))):
                is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_stored and ast.unparse(node.value) == "self":
                    found[node.attr] = None
            found |= dict.fromkeys(inspect.get_annotations(owner))
            found |= {name: getattr(cls, name, None) for name in vars(owner)}
    hidden = HANDED_OUT.get(cls, [])
    return {
        name: member
        for name, member in sorted(found.items())
        if (name in PROTOCOLS or not name.startswith("_")) and name not in hidden
        if not any(getattr(base, name, ...) is member for base in public_bases(cls))
    }


def describe(name, value):
    if not inspect.isclass(value):
        yield name + arguments(value)
        return
    is_constructed = value.__name__ not in MADE_BY_TAPELIB and not issubclass(value, Exception)
    bases = [base.__name__ for base in public_bases(value) if base is not object]
    signature = arguments(value) if is_constructed else ""
    yield f"class {name}{signature}{': ' * bool(bases)}{', '.join(bases)}"
    for member_name, member in members(value).items():
        if isinstance(member, enum.Enum):
            yield f"    {member_name} = {member.value}"
        else:
            yield f"    {member_name}{arguments(member) if inspect.isfunction(member) else ''}"


def interface():
    named = {**EXPORTED, **{cls.__name__: cls for cls in HANDED_OUT}}
    return [line for name, value in named.items() for line in describe(name, value)]


def test_names_and_signatures():
    assert interface() == (ROOT / "tests" / "data" / "public_names.txt").read_text().splitlines()


@pytest.mark.parametrize("name", EXPORTED)
def test_every_name_has_an_example(name):
    assert ">>> " in EXPORTED[name].__doc__


def test_every_member_has_a_docstring_or_is_described_by_its_class():
    undescribed = [
        f"{cls.__name__}.{name}"
        for cls in filter(inspect.isclass, [*EXPORTED.values(), *HANDED_OUT])
        for name, member in members(cls).items()
        if not (name in PROTOCOLS or cls.__name__ == "Tensor")
        if not (isinstance(member, property) or inspect.isfunction(member)) or not member.__doc__
        if not any(re.search(rf"\b{name}\b", base.__doc__ or "") for base in cls.__mro__)
        if not (inspect.isfunction(member) and inspect.getdoc(member))
    ]
    assert not undescribed
