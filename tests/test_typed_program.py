"""The program that CI type-checks is also right."""

from tests.support import typed_program


def test_it_runs():
    typed_program.main()
