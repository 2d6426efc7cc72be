"""`scipy.spatial` under its own names."""

import numpy as np
import pytest
from scipy import spatial
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.spatial.transform import Rotation

import tapelib as tl
from tests.support.numerical import assert_close
from tests.support.stock_scipy import X, check, check_transforms, table

METRICS = """
    braycurtis canberra chebyshev cityblock correlation cosine euclidean jensenshannon seuclidean
    sqeuclidean
""".split()  # noqa: SIM905
SEQUENCES = ("xyz", "ZYX", "zxz", "YXY", "yxz", "XZY")
FIXED = Rotation.from_rotvec([0.3, -0.2, 0.5])


def cloud(x):
    return x.reshape(4, 3)


def turns(x):
    return Rotation.from_rotvec(cloud(x) - 0.6)


def by_neighbours(x):
    pairs = spatial.KDTree(cloud(x)).query_pairs(1.1, output_type="ndarray")
    return np.sum(np.diff(cloud(x)[pairs], axis=1) ** 4)


TRACEABLE = (
    lambda x: [pdist(cloud(x), metric) for metric in METRICS],
    lambda x: [cdist(cloud(x), cloud(x)[:2] ** 2 + 0.1, metric) for metric in METRICS],
    lambda x: pdist(cloud(x), "minkowski", p=3, w=x[:3]),
    lambda x: [
        pdist(cloud(x), metric, w=x[:3]) for metric in ("euclidean", "cosine", "correlation")
    ],
    lambda x: cdist(x.reshape(6, 2), [[0, 1]], "mahalanobis"),
    lambda x: pdist(cloud(X), "mahalanobis", VI=np.diag(x[:3]) + 0.1),
    lambda x: pdist(cloud(x), "seuclidean", V=x[:3]),
    lambda x: cdist(cloud(x), cloud(x)[:1], lambda u, v: np.sum(u * v**2)),
    lambda x: squareform(pdist(cloud(x))),
    lambda x: squareform(squareform(x[:6]) ** 2),
    lambda x: (spatial.distance.euclidean(x[:3], x[3:6]), spatial.distance.cosine(x[:3], x[3:6])),
    lambda x: Rotation.from_rotvec(x[:3]).as_matrix(),
    lambda x: Rotation.from_rotvec(x[:3] - X[:3]).apply([1, 2, 3]),
    lambda x: Rotation.from_rotvec(x[:3] - X[:3]).as_rotvec(),
    lambda x: turns(x).as_quat(canonical=True, scalar_first=True),
    lambda x: Rotation.from_quat(x.reshape(3, 4) - 0.8).as_rotvec(degrees=True),
    lambda x: Rotation.from_quat(x[:4], scalar_first=True).as_mrp(),
    lambda x: Rotation.from_mrp(cloud(x)).as_quat(),
    lambda x: [Rotation.from_euler(order, cloud(x)).as_quat() for order in SEQUENCES],
    lambda x: Rotation.from_euler("z", 40 * x[0], degrees=True).as_matrix(),
    lambda x: Rotation.from_euler("xy", [x[0], 0.2]).as_matrix(),
    lambda x: [turns(x).as_euler(order) for order in SEQUENCES],
    lambda x: Rotation.from_matrix(Rotation.from_rotvec(cloud(x) * 1.7).as_matrix()).as_quat(),
    lambda x: Rotation.from_matrix(x[:9].reshape(3, 3) + 2 * np.eye(3)).as_quat(),
    lambda x: (turns(x).apply(cloud(x)), turns(x).apply(x[:3], inverse=True)),
    lambda x: (
        FIXED.apply(cloud(x)),
        (FIXED * turns(x)).as_quat(),
        (turns(x) * FIXED.inv()).as_quat(),
    ),
    lambda x: (turns(x)[1] * turns(x)[2:].inv()).magnitude(),
    lambda x: (turns(x) ** 0.375).as_quat(),
    lambda x: turns(x).mean(x[:4]).as_matrix(),
    lambda x: Rotation.concatenate([FIXED, turns(x)]).as_matrix(),
)
EAGER = (
    by_neighbours,
    lambda x: (spatial.ConvexHull(cloud(x)).volume, spatial.ConvexHull(cloud(x)).area),
    lambda x: spatial.cKDTree(cloud(x)).query(cloud(x) ** 2, 2)[0],
    lambda x: spatial.KDTree(cloud(X)).query(x[3:6] + 0.3, p=1)[0],
    lambda x: spatial.KDTree(cloud(x), boxsize=1.6).query(cloud(x), [2])[0],
    lambda x: x[spatial.cKDTree(x[:, None]).query_ball_point([x[0]], 0.2)],
    lambda x: cloud(x)[spatial.ConvexHull(x.reshape(6, 2)).simplices % 4],
    lambda x: x[spatial.Delaunay(x.reshape(6, 2)).simplices],
    lambda x: Rotation.align_vectors(cloud(x), cloud(x)[::-1] ** 2, x[:4])[0].as_matrix(),
)


@table(*TRACEABLE, *EAGER)
def test_value_and_derivatives(program):
    check(program)


@table(*TRACEABLE)
def test_traced_and_batched(program):
    check_transforms(program)


def test_the_distance_of_a_point_from_itself_has_no_slope():
    def energy(points):
        return np.sum(np.exp(-cdist(points, points)))

    check(lambda x: energy(cloud(x)))


def test_a_rotation_that_outlives_its_gradient_is_usable():
    kept = []
    tl.grad(lambda x: kept.append(Rotation.from_rotvec(x)) or x[0])(X[:3])
    assert_close(kept[0].as_matrix(), Rotation.from_rotvec(X[:3]).as_matrix())


def test_what_a_structure_measures_is_not_taken_for_a_constant():
    with pytest.raises(tl.errors.NoRuleError, match="equations"):
        tl.grad(lambda x: spatial.ConvexHull(x.reshape(6, 2)).equations.sum())(X)


def test_the_power_of_a_rotation_by_its_exponent():
    slope = tl.jacobian(lambda n: (FIXED**n).as_rotvec())(0.3)
    assert_close(slope, FIXED.as_rotvec(), 1e-9)
