"""Conversions in code that tapelib cannot follow, since it has no source."""

import numpy as np

as_plain = eval("lambda x: np.asarray(x)", {"np": np})
as_float = eval("lambda x: float(x)")
