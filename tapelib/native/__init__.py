"""The back end for `jit_compile=True`, which `program.py` takes through these stages:

1. `parts` replaces complex values by their real and imaginary parts. `row_blocks` reorders
   the work on huge matrices.
2. `lowering` turns each node of a graph into the views and statements of `loop_ir`.
3. `loop_ir` fuses those into loops as they come, and gives each loop its vectors and chunks.
4. `codegen` writes LLVM's assembly language, with `math` for the elementwise functions. That of
   the routines in `linalg` is written as soon as the lowering meets them.
5. `llvm` compiles the text for this CPU.
"""

from tapelib.plumbing import extras

with extras.needed("jit", by="jit_compile=True"):
    import llvmlite.binding  # noqa: F401
    import scipy  # noqa: F401
