"""The native back end: graphs as loops, and loops as machine code for this CPU. It is internal."""

from tapelib.plumbing import extras

with extras.needed("jit", by="jit_compile=True"):
    import llvmlite.binding  # noqa: F401
    import scipy  # noqa: F401
