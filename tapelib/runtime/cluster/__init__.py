"""Dask workers as devices. Only `connect` is imported without Dask."""
