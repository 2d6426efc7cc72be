"""`scipy.linalg`, `scipy.fft` and `scipy.fftpack` under their own names."""

import numpy as np
import pytest
from scipy import fft, fftpack, linalg

import tapelib as tl
from tests.support.numerical import assert_close
from tests.support.stock_scipy import X, check, check_transforms, table


def square(x):
    return x[:9].reshape(3, 3) + np.diag([1.0, 2.5, 4.0])


def tall(x):
    return x.reshape(4, 3)


def complex_square(x):
    return square(x) + 1j * x[3:].reshape(3, 3)


def control(x):
    """A, B, Q and R."""
    return (
        square(x) / 3 - 1,
        x[6:].reshape(3, 2),
        square(x) @ square(x).T + np.eye(3),
        np.diag(x[:2]) + 0.1,
    )


def bands(x):
    return np.stack([x[:4] / 4, 2 + x[4:8]])


TRACEABLE = (
    lambda x: linalg.svd(square(x)),
    lambda x: linalg.svd(tall(x), full_matrices=False),
    lambda x: linalg.svd(tall(x).T, False, lapack_driver="gesvd"),
    lambda x: linalg.svd(tall(x), compute_uv=False),
    lambda x: linalg.qr(square(x)),
    lambda x: linalg.qr(tall(x), mode="economic"),
    lambda x: linalg.qr(tall(x), mode="r"),
    lambda x: linalg.qr(tall(x).T),
    lambda x: linalg.qr(complex_square(x)),
    lambda x: linalg.pinv(tall(x)),
    lambda x: linalg.pinv(np.outer(x[:3], x[3:7]), rtol=1e-9, return_rank=True),
    lambda x: linalg.pinvh(square(x) + square(x).T),
    lambda x: linalg.eigh_tridiagonal(x[:5], x[5:9]),
    lambda x: linalg.eigh_tridiagonal(x[:5], x[5:9], select="i", select_range=(1, 2)),
    lambda x: linalg.eigvalsh_tridiagonal(x[:5], x[5:9]),
    lambda x: linalg.solveh_banded(bands(x), x[8:]),
    lambda x: linalg.solveh_banded(bands(x)[::-1], x[4:].reshape(4, 2), lower=True),
    lambda x: linalg.solve_toeplitz((x[:4] + [3, 0, 0, 0], x[4:8]), x[8:]),  # noqa: RUF005
    lambda x: linalg.solve_continuous_are(*control(x)),
    lambda x: linalg.solve_continuous_are(
        *control(x), e=np.eye(3) + square(x) / 9, s=tall(x)[:3, :2] / 90, balanced=False
    ),
    lambda x: linalg.solve_discrete_are(*control(x)),
    lambda x: linalg.solve_discrete_are(
        *control(x), e=np.eye(3) + square(x) / 9, s=tall(x)[:3, :2] / 90, balanced=False
    ),
    lambda x: linalg.solve_discrete_are(x[0], x[1], x[2], [[x[3]]]),
    lambda x: linalg.solve_discrete_lyapunov(square(x) / 9, np.diag(x[:3])),
    lambda x: linalg.polar(square(x)),
    lambda x: (linalg.cosm(square(x)), linalg.sinhm(square(x))),
    lambda x: linalg.lu(square(x)[::-1]),
    lambda x: linalg.lu(square(x)[[1, 2, 0]], permute_l=True),
    lambda x: fft.fft(x),
    lambda x: fft.ifft(x + 1j * x[::-1], n=7, norm="ortho", workers=2),
    lambda x: (fft.rfft(tall(x), axis=0), fft.irfft(x * (1 + 1j), 9)),
    lambda x: (fft.hfft(x * (1 + 2j)), fft.ihfft(x, norm="forward")),
    lambda x: (fft.fft2(tall(x), s=(5, 2)), fft.ifft2(tall(x))),
    lambda x: (
        fft.fftn(tall(x), axes=[0]),
        fft.ifftn(tall(x), s=(-1, 4)),
        fft.fftn(tall(x), s=[5]),
    ),
    lambda x: (fft.rfft2(tall(x)), fft.irfft2(tall(x) * 1j, s=(4, 5))),
    lambda x: (fft.rfftn(tall(x), (6, 4)), fft.irfftn(tall(x), axes=(1, 0))),
    lambda x: (fft.hfft2(tall(x) * (1 + 1j)), fft.ihfft2(tall(x), norm="ortho")),
    lambda x: (fft.hfftn(tall(x) * (2 + 1j), (3, 5), norm="forward"), fft.ihfftn(tall(x))),
    lambda x: (
        fft.fftshift(x),
        fft.ifftshift(tall(x), 0),
        fft.fftfreq(5, x[0]),
        fft.rfftfreq(4, x[1]),
    ),
    lambda x: [fft.dct(x, kind, norm=norm) for kind in (1, 2, 3, 4) for norm in (None, "ortho")],
    lambda x: [fft.dst(x, kind, norm=norm) for kind in (1, 2, 3, 4) for norm in (None, "ortho")],
    lambda x: [fft.idct(tall(x), kind, 6, 0, "forward") for kind in (1, 2, 3, 4)],
    lambda x: [fft.idst(x * (1 + 2j), kind, 5) for kind in (1, 2, 3, 4)],
    lambda x: [fft.dct(x, kind, norm="ortho", orthogonalize=False) for kind in (1, 2, 3)],
    lambda x: [fft.idst(x, kind, orthogonalize=True) for kind in (2, 3)],
    lambda x: (fft.dctn(tall(x), norm="ortho"), fft.idctn(tall(x), 3, s=(5, 2))),
    lambda x: (fft.dstn(tall(x), axes=0), fft.idstn(tall(x), 1)),
    lambda x: (fftpack.fft(x, 5), fftpack.ifft(tall(x), None, 0, True)),
    lambda x: (fftpack.fft2(tall(x), shape=(3, 4)), fftpack.ifftn(tall(x), axes=0)),
    lambda x: [fftpack.idct(x, kind) + fftpack.dst(x, kind, norm="ortho") for kind in (1, 2, 3)],
    lambda x: (fftpack.idstn(tall(x), shape=(2, 5)), fftpack.idct(tall(x), 2, 5, 0, "ortho")),
    lambda x: [f(tall(x), n, 0) for f in (fftpack.rfft, fftpack.irfft) for n in (None, 1, 3, 7)],
    lambda x: (fft.fht(x, 0.2, 0.5), fft.ifht(x, 0.2, 1.0, 0.1, 0.3)),
)
EAGER = (
    lambda x: linalg.qr(square(x), pivoting=True)[:2],
    lambda x: linalg.eig(square(x)),
    lambda x: linalg.eig(square(x) - 2 * np.triu(square(x), 1), left=True),
    lambda x: linalg.eig(complex_square(x), right=False),
    lambda x: linalg.eig(square(x), np.eye(3) + x[3:].reshape(3, 3) / 40, left=True),
    lambda x: np.abs(linalg.eig(square(x), np.eye(3) + x[3:].reshape(3, 3) / 4)[1]),
    lambda x: linalg.eigvals(square(x), np.diag(x[9:])),
    lambda x: linalg.lstsq(tall(x), x[:4] ** 2),
    lambda x: linalg.lstsq(tall(x).T, square(x)[:, :2], lapack_driver="gelsy")[0],
    lambda x: linalg.lstsq(np.outer(x[:4], x[4:7]), x[8:], cond=1e-9)[0],
    lambda x: linalg.logm(square(x)),
    lambda x: linalg.logm(complex_square(x)),
    lambda x: linalg.logm(x[0] * np.eye(2) + (x[1] - X[1]) * square(x)[1:, 1:]),
    lambda x: linalg.fractional_matrix_power(square(x), x[9] - 1),
    lambda x: linalg.orth(tall(x)),
    lambda x: linalg.eigh_tridiagonal(x[:5], x[5:9], select="v", select_range=(0.0, 2.0)),
)


@table(*TRACEABLE, *EAGER)
def test_value_and_derivatives(program):
    check(program)


@table(*TRACEABLE)
def test_traced_and_batched(program):
    check_transforms(program)


def test_real_eigenvalues_have_real_vectors():
    def first(x):
        return linalg.eig(square(x))[1][0, 0]

    assert tl.value_and_grad(first)(X)[0].dtype == first(X).dtype == float


@pytest.mark.filterwarnings("ignore:.*logm")
def test_the_curvature_of_a_logarithm_in_small_units():
    # logm(t A) is log(t) I + logm(A).
    assert_close(tl.hessian(lambda t: linalg.logm(t * 1e-30 * square(X))[0, 0])(1.0), -1.0)


@pytest.mark.filterwarnings("ignore:.*logm")
def test_a_singular_matrix_has_no_negative_power():
    value, _ = tl.vjp(lambda a: linalg.fractional_matrix_power(a, -0.5), np.diag([0.0, 2.0]))
    assert np.isnan(value).all()
