import re
import runpy
from pathlib import Path

import numpy as np

import tapelib as tl
from tests.support.numerical import assert_close, numerical_gradient

EXAMPLES = Path(__file__).parent.parent / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def numbers(line):
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_predator_prey(tmp_path, capsys):
    example = load("predator_prey")
    example["main"](tmp_path / "fit.png")
    lines = capsys.readouterr().out.splitlines()
    estimates, errors = np.transpose([numbers(line) for line in lines[:6]])
    assert estimates[:4].tolist() == [0.540, 0.0272, 0.796, 0.0237]
    assert lines[6] == "sum of squares 2.019"
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")

    def relative(z):
        return example["sum_of_squares"](z * estimates)

    steps = 1e-4 * np.eye(6)
    gradients = [[numerical_gradient(relative, 1 + s * step) for s in (1, -1)] for step in steps]
    hessian = [(above - below) / 2e-4 for above, below in gradients]
    expected = estimates * np.sqrt(np.diag(2 * 2.019 / 36 * np.linalg.inv(hessian)))
    assert_close(errors / expected, np.ones(6), 0.02)


def test_heat_inverse(tmp_path, capsys):
    load("heat_inverse")["main"](tmp_path / "plate.png")
    assert numbers(capsys.readouterr().out)[0] < 0.3


def test_kalman_filter(capsys):
    load("kalman_filter")["main"]()
    rows = list(map(numbers, capsys.readouterr().out.splitlines()))
    assert len(rows) == 4
    for estimate, error, truth in rows:
        assert abs(estimate - truth) < 3 * error < truth


def test_wrong_gradient(capsys, short_searches):
    load("wrong_gradient")["main"]()
    printed = capsys.readouterr().out
    assert "forward mode gives 1\n  finite differences give -1 " in printed
    assert "custom rule of huber" in printed
    assert re.search(r"args = \(array\(\[[^,]*\]\), ", printed), "it is shrunk to one entry"


def test_quantum_well(tmp_path, capsys):
    load("quantum_well")["main"](tmp_path / "well.png")
    wanted, found = map(numbers, capsys.readouterr().out.splitlines()[:2])
    assert_close(found, wanted, 2e-3)


def test_sparse_newton(tmp_path, capsys):
    example = load("sparse_newton")
    example["main"](tmp_path / "slab.png")
    centre, slope, curvature, influence = numbers(capsys.readouterr().out.split("plot")[0])
    below, at, above = (example["newton"](heating).max() for heating in (4.999, 5.0, 5.001))
    assert_close([centre, slope, influence], [at, *[(above - below) / 2e-3] * 2], 1e-7)
    assert_close(curvature, (above - 2 * at + below) / 1e-6, 1e-6)


def test_batch_norm_digits(capsys):
    example = load("batch_norm_digits")
    example["main"]("3")
    *losses, [accuracy] = map(numbers, capsys.readouterr().out.splitlines())
    assert losses[-1][0] < 0.05 and accuracy > 0.9

    images, labels = example["load_digits"](return_X_y=True)
    params, data = example["first_params"](), (images[:101], labels[:101])

    def on_the_whole_batch(first):
        h = data[0] @ first
        h = h - h.mean(axis=0)
        h = h / np.sqrt(np.mean(h * h, axis=0) + 1e-5)
        z = np.where(h.real > 0, h, 0) @ params["last"]
        return np.sum(np.log(np.sum(np.exp(z), axis=1)) - z[np.arange(101), data[1]])

    with tl.runtime.Context(cpu_devices=3) as context:
        loss = tl.runtime.data_parallel(example["cross_entropy"], context.devices())
        found = tl.grad(loss)(params, *data)["first"]
    # A complex step, since a real one would cross the kinks.
    for direction in np.random.default_rng(0).normal(size=(5, *found.shape)):
        slope = on_the_whole_batch(params["first"] + 1e-20j * direction).imag / 1e-20
        assert_close(np.sum(found * direction), slope, 1e-10)


def test_counting_device(capsys):
    load("counting_device")["main"]()
    assert re.search(rf"tanh +3 calls +{3 * 50 * 20 * 8} bytes", capsys.readouterr().out)


def test_cluster_fit(capsys):
    load("cluster_fit")["main"](rows=40_000)
    *rows, last = capsys.readouterr().out.splitlines()
    assert len(rows) == 5
    for estimate, error, truth in (map(float, re.findall(r"-?\d+\.\d+", row)) for row in rows):
        assert abs(estimate - truth) < 4 * error < 0.05
    assert "2 workers" in last


def test_stiffest_bracket(tmp_path, capsys):
    example = load("stiffest_bracket")
    example["main"](tmp_path / "bracket.png", rounds=15)
    before, after, share = numbers(capsys.readouterr().out.split("plot")[0])
    assert after < before / 3 and abs(share - 0.4) < 1e-3

    design, direction = np.random.default_rng(0).uniform(0.2, 1, (2, *example["SHAPE"]))
    above, below = (example["compliance"](design + step * direction) for step in (1e-4, -1e-4))
    slope = np.sum(tl.grad(example["compliance"])(design) * direction)
    assert_close(slope / ((above - below) / 2e-4), 1, 1e-5)


def test_image_registration(tmp_path, capsys):
    load("image_registration")["main"](tmp_path / "aligned.png")
    found, truth = map(numbers, capsys.readouterr().out.splitlines()[:2])
    assert_close(found, truth, 0.02)
