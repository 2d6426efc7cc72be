"""What the coverage page lists as absent raises by name, and gives no number."""

import numpy as np
import pytest
from scipy import (
    integrate,
    interpolate,
    linalg,
    ndimage,
    optimize,
    signal,
    sparse,
    spatial,
    special,
    stats,
)
from scipy.sparse import csgraph
from scipy.sparse.linalg import eigs, lobpcg, lsqr

import tapelib as tl

POINTS = np.random.default_rng(0).uniform(1, 2, (6, 6))
LINE = np.linspace(0, 1, 6)


def stepped(m):
    solver = integrate.ode(lambda t, y: -m[0, 0] * y)
    return solver.set_initial_value(m[0]).integrate(1)


ABSENT = {
    "set_initial_value": stepped,
    "linprog": lambda m: optimize.linprog(m[0], bounds=(1, 2)).fun,
    "eigs": lambda m: eigs(sparse.csr_array(m), 2)[0].real,
    "lsqr": lambda m: lsqr(sparse.csr_array(m), LINE)[0],
    "lobpcg": lambda m: lobpcg(sparse.diags_array(m.ravel()), POINTS.reshape(-1, 1))[0],
    "dijkstra": lambda m: csgraph.dijkstra(sparse.csr_array(m)),
    "smoothing": lambda m: interpolate.UnivariateSpline(LINE, m[0], s=1)(0.5),
    "cubic": lambda m: interpolate.griddata(POINTS[:, :2], m[0], POINTS[:, :2].mean(0), "cubic"),
    "structure": lambda m: ndimage.grey_dilation(m, structure=POINTS[:2, :2]),
    "generic_filter": lambda m: ndimage.generic_filter(m, np.ptp, 3),
    "remez": lambda m: signal.remez(9, [0, 0.1, 0.2, 0.5], m[0, :2]),
    "equations": lambda m: spatial.ConvexHull(m[:, :2]).equations,
    "schur": lambda m: linalg.schur(m)[0],
    "qz": lambda m: linalg.qz(m, POINTS.T)[0],
    "hessenberg": lambda m: linalg.hessenberg(m),
    "ldl": lambda m: linalg.ldl(m + m.T)[1],
    "ellipj": lambda m: special.ellipj(m, 0.5)[0],
    "struve": lambda m: special.struve(0, m),
    "ncx2": lambda m: stats.ncx2.cdf(m, 2, 1),
}


@pytest.mark.parametrize("name", ABSENT)
def test_it_is_refused_by_name(name):
    with pytest.raises(TypeError, match=name):
        tl.grad(lambda m: np.sum(ABSENT[name](m)))(POINTS)
