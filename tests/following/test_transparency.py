"""Followed code is the user's own: it runs once, from its own lines, and nothing is patched."""

import importlib
import linecache
import math
import os
import subprocess
import sys
import textwrap
import threading
import traceback
import warnings
import zipfile

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import ConversionError

RUNS = [tl.grad, tl.function, lambda f: tl.function(tl.grad(f))]


def test_it_runs_once(capsys):
    def f(x):
        print("running")
        work = np.zeros(2)
        work[0] = math.sin(x)
        return np.asarray([work[0], x]).sum()

    assert tl.grad(f)(0.0) == 2
    assert capsys.readouterr().out == "running\n"


def test_another_thread_sees_nothing_patched():
    def look():
        return np.asarray, np.zeros, math.sin, float, f.__code__, type(np.zeros(2)), set(globals())

    def f(x):
        thread = threading.Thread(target=lambda: seen.append(look()))
        thread.start()
        thread.join()
        return math.sin(x)

    seen = []
    assert tl.grad(f)(0.0) == 1
    assert seen == [look()]


class Failing:
    @property
    def value(self):
        return {}["missing"]

    def __add__(self, other):
        return self.value


def fails(x):
    return Failing() + x


@pytest.mark.parametrize("run", RUNS)
def test_a_traceback_has_the_lines_of_the_plain_call(run):
    def frames(f):
        with pytest.raises(KeyError, match="missing") as caught:
            f(1.0)
        found = [(x.filename, x.name, x.lineno, x.colno) for x in traceback.extract_tb(caught.tb)]
        return found[[name for _, name, *_ in found].index("fails") :]

    assert frames(run(fails)) == frames(fails)


def branching(x):
    total = 0.0
    for n in range(2):
        if n:
            total += math.sin(x)
        else:
            total -= float(x) * x
    return total


def test_a_debugger_steps_through_the_same_lines_and_variables():
    def steps(f):
        def step(frame, event, argument):
            if frame.f_code.co_name != "branching":
                return None
            found.append((frame.f_code.co_filename, frame.f_lineno, event, sorted(frame.f_locals)))
            return step

        found, before = [], sys.gettrace()
        sys.settrace(step)
        try:
            f(1.0)
        finally:
            sys.settrace(before)
        return found

    assert steps(tl.grad(branching)) == steps(branching) != []
    # In a trace, a statement's driver makes further stops on its first line.
    assert {x[:2] for x in steps(tl.function(branching))} == {x[:2] for x in steps(branching)}


def test_a_warning_points_at_the_caller():
    def old(x):
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        return x

    with pytest.warns(DeprecationWarning, match="old") as caught:
        tl.grad(f := lambda x: old(x))(1.0)
    assert (caught[0].filename, caught[0].lineno) == (__file__, f.__code__.co_firstlineno)


def test_lambdas_on_one_line_are_told_apart():
    pair = lambda x: math.sin(x), lambda x: 3 * math.sin(x)
    assert [tl.grad(f)(0.0) for f in pair] == [1, 3]


class TestFiles:
    @pytest.fixture
    def imported(self, tmp_path, monkeypatch):
        def load(data, folder=tmp_path):
            (tmp_path / "a_model.py").write_bytes(data)
            monkeypatch.syspath_prepend(folder)
            return importlib.import_module("a_model")

        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        yield load
        sys.modules.pop("a_model", None)

    @pytest.mark.parametrize(
        "saved",
        [
            lambda text: text.replace("\n", "\r\n").encode(),
            lambda text: text.encode("utf-8-sig"),
            lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
            lambda text: text.replace("    ", "\t").replace("\ndef", "\n\x0c\ndef").encode(),
        ],
    )
    def test_saved_in_another_way(self, imported, saved):
        text = "import math\ndef f(x):\n    é = len('é')\n    return é * math.sin(x)"
        assert tl.grad(imported(saved(text)).f)(0.0) == 1

    def test_in_an_archive(self, imported, tmp_path):
        with zipfile.ZipFile(tmp_path / "models.zip", "w") as archive:
            archive.writestr("a_model.py", "import math\nf = lambda x: 2 * math.sin(x)")
        assert tl.grad(imported(b"", tmp_path / "models.zip").f)(0.0) == 2

    def test_an_edit_never_gives_another_function(self, imported, tmp_path):
        text = b"import math\nf = lambda x: 2 * x\ng = lambda x: 2 * math.sin(x)\n"
        module = imported(text)
        (tmp_path / "a_model.py").write_bytes(text.replace(b"2", b"30"))
        linecache.checkcache()
        assert tl.grad(module.f)(0.0) == 2
        with pytest.raises(ConversionError, match="edited after it was imported"):
            tl.grad(module.g)(0.0)
        assert tl.grad(importlib.reload(module).g)(0.0) == 30


def test_in_ipython(tmp_path):
    cells = [
        "import math, numpy as np, tapelib as tl",
        "%pwd\nclass A:\n    def f(self, x):\n        return math.sin(x)\n",
        "def g(x):\n    return np.array([A().f(x), x]).sum()\nslopes = [tl.grad(g)(0.0)]",
        "def g(x):\n    return 3 * A().f(x)\nslopes += [tl.grad(g)(0.0)]",
        "%%time\ndef g(x):\n    return 4 * math.sin(x)\nslopes += [tl.grad(g)(0.0)]",
        "%time slopes += [tl.grad(lambda x: 5 * math.sin(x))(0.0)]",
        "%%timeit -n1 -r1\nslopes.append(tl.grad(lambda x: 6 * math.sin(x))(0.0))",
        "print(*slopes)",
    ]
    script = f"""
        from IPython import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[-1] == "2.0 3.0 4.0 5.0 6.0", done.stdout + done.stderr
