"""What each elementwise op does to one element, or to a vector of them."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from tapelib.native.value import Value


class Element(NamedTuple):
    # Its operands have the dtypes of the loop that NumPy would run, and all the same lanes.
    function: Callable[..., Value]
    # The kinds of that loop's last operand for which it is right.
    kinds: str = "f"
    # Roughly how many instructions it takes.
    cost: int = 1


ELEMENTS: dict[str, Element] = {
    "add": Element(operator.add, "fiu"),
    "subtract": Element(operator.sub, "fiu"),
    "multiply": Element(operator.mul, "fiu"),
    "divide": Element(operator.truediv),
    "select": Element(lambda flag, x, y: flag.code.select(flag, x, y), "fiub"),
}
