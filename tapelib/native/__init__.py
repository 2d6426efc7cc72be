"""The native back end: graphs as loops, and loops as machine code for this CPU. It is internal."""

try:
    import llvmlite.binding  # noqa: F401
    import scipy  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jit_compile=True needs llvmlite and SciPy. Install the extra `jit`: in a clone, "
        "pip install '.[jit]'."
    ) from error
