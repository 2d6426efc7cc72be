"""Example counts as shares of the profile's, so that a deeper profile lengthens every test."""

from hypothesis import settings


def share(fraction, **options):
    return settings(max_examples=max(1, round(fraction * settings().max_examples)), **options)
