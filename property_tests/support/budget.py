"""Example counts as shares of the profile's, so that a deeper profile lengthens every test."""

from hypothesis import settings

from tests.support.depth import DEEP


def share(fraction, quick=None, **options):
    """A test whose examples are slow may take the smaller share `quick` in the default run."""
    fraction = fraction if DEEP or quick is None else quick
    return settings(max_examples=max(1, round(fraction * settings().max_examples)), **options)
