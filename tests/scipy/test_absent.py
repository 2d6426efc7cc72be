"""What the coverage page lists as absent raises by name, and gives no number."""

import numpy as np
import pytest
from scipy import integrate, interpolate, linalg, ndimage, optimize, signal, sparse, spatial, stats
from scipy.sparse import csgraph
from scipy.sparse.linalg import eigs, lobpcg, lsqr, svds

import tapelib as tl

POINTS = np.random.default_rng(0).uniform(1, 2, (6, 6))
LINE = np.linspace(0, 1, 6)


def stepped(m):
    solver = integrate.ode(lambda t, y: -m[0, 0] * y)
    return solver.set_initial_value(m[0]).integrate(1)


ABSENT = {
    "solve_bvp": lambda m: (
        integrate.solve_bvp(
            lambda t, y: [y[1], m[0, 0] * y[0]], lambda a, b: [a[0], b[0] - 1], LINE, POINTS[:2]
        ).y
    ),
    "set_initial_value": stepped,
    "linprog": lambda m: optimize.linprog(m[0], bounds=(1, 2)).fun,
    "nnls": lambda m: optimize.nnls(m, LINE)[0],
    "eigs": lambda m: eigs(sparse.csr_array(m), 2)[0].real,
    "svds": lambda m: svds(sparse.csr_array(m), 2)[1],
    "lsqr": lambda m: lsqr(sparse.csr_array(m), LINE)[0],
    "lobpcg": lambda m: lobpcg(sparse.diags_array(m.ravel()), POINTS.reshape(-1, 1))[0],
    "dijkstra": lambda m: csgraph.dijkstra(sparse.csr_array(m)),
    "smoothing": lambda m: interpolate.UnivariateSpline(LINE, m[0], s=1)(0.5),
    "griddata": lambda m: interpolate.griddata(POINTS[:, :2], m[0], POINTS[:, :2].mean(0)),
    "RBFInterpolator": lambda m: interpolate.RBFInterpolator(POINTS[:, :2], m[0])(POINTS[:, 2:4]),
    "grey_dilation": lambda m: ndimage.grey_dilation(m, 3),
    "medfilt": lambda m: signal.medfilt(m),
    "upfirdn": lambda m: signal.upfirdn(LINE, m[0], 2),
    "equations": lambda m: spatial.ConvexHull(m[:, :2]).equations,
    "schur": lambda m: linalg.schur(m)[0],
    "qz": lambda m: linalg.qz(m, POINTS.T)[0],
    "hessenberg": lambda m: linalg.hessenberg(m),
    "ldl": lambda m: linalg.ldl(m + m.T)[1],
    "ncx2": lambda m: stats.ncx2.cdf(m, 2, 1),
}


@pytest.mark.parametrize("name", ABSENT)
def test_it_is_refused_by_name(name):
    with pytest.raises(TypeError, match=name):
        tl.grad(lambda m: np.sum(ABSENT[name](m)))(POINTS)
