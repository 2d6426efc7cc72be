"""`scipy.integrate`. The sums over samples, such as `simpson`, are simply followed.

- `odes` has `solve_ivp` and `odeint`, and `solutions` what they give besides arrays;
- `trajectories` has the op behind them, whose derivatives are again trajectories;
- `stepping` runs SciPy's steppers for it, and `adjoints` its backward pass for many parameters;
- `compiled` is the same op as a loop of the graph, with the methods in `explicit` and `radau`;
- `quadrature` has `quad` and its kin, and `boundary_values` has `solve_bvp`.
"""

from tapelib.scipy._integrate import boundary_values, odes, quadrature  # noqa: F401
