"""An assignment is made of indices. The costs that they pick out carry the derivative."""

from typing import Any

import scipy.optimize

from tapelib.core.operands import as_array
from tapelib.scipy._declare import stock
from tapelib.scipy._values import on_values


@stock(scipy.optimize.linear_sum_assignment)
def linear_sum_assignment(cost_matrix: Any, maximize: bool = False) -> Any:
    return on_values(scipy.optimize.linear_sum_assignment, as_array(cost_matrix), maximize)
