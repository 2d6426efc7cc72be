"""Dask workers as devices. Only `connect` is imported without Dask.

`device` turns ops into tasks, `client` waits for them, and `shipping` has what runs on a worker.
"""
