"""Every declared op, by its name. Saved graphs hold these names, so none may ever change."""

import reprlib
from collections.abc import Sequence

from tapelib.core.op import Op
from tapelib.core.overrides import NUMPY_PACKAGES, SCIPY_PACKAGES, load
from tapelib.errors import InvalidValueError
from tapelib.ops.results.inference import Inference, ResultRule

REGISTRY: dict[str, Op] = {}


def register(
    op: Op, result: ResultRule, operand_count: int | None, param_names: Sequence[str] = ()
) -> None:
    """Give the op its rule, and make it known by name. A count of None allows any but zero."""
    if op.name in REGISTRY:
        raise ValueError(f"{op.name} is declared twice")
    op.infer = Inference(op, result, operand_count, param_names)
    REGISTRY[op.name] = op


def op_named(name: str) -> Op:
    """The op with this name. SciPy is imported only if the name is one of its own."""
    if isinstance(name, str) and name not in REGISTRY:
        for module in NUMPY_PACKAGES.values():
            load(module)
        for package, module in SCIPY_PACKAGES.items():
            if name.startswith(f"{package}."):
                try:
                    load(module)
                except ImportError as error:
                    raise InvalidValueError(f"Cannot use {reprlib.repr(name)}: {error}") from error
    if isinstance(name, str) and name in REGISTRY:
        return REGISTRY[name]
    import difflib  # Not at the top, where it would slow `import tapelib`.

    similar = difflib.get_close_matches(str(name)[:80], list(REGISTRY))
    hint = f" Did you mean {' or '.join(map(repr, similar))}?" if similar else ""
    raise InvalidValueError(f"There is no op named {reprlib.repr(name)}.{hint}")
