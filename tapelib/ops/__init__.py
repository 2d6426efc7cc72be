"""The primitive ops, by family, and the means to declare them.

Importing a module declares its ops. Those named here are the ones that a bare Tensor needs;
`tapelib.numpy` imports the rest.
"""

from tapelib.ops import arithmetic, builtins, logic, matmul, transcendental, views  # noqa: F401
