"""The program that CI type-checks is also right."""

from tests import typed_program


def test_it_runs():
    typed_program.main()
