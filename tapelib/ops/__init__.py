"""The primitive ops, by family, and the means to declare them.

Importing a module declares its ops. Those named here are the ones that a bare Tensor needs;
`tapelib.numpy` imports the rest.
"""

from tapelib.ops.aliasing import writes  # noqa: F401
from tapelib.ops.elementwise import arithmetic, builtins, logic, transcendental  # noqa: F401
from tapelib.ops.linalg import matmul  # noqa: F401
