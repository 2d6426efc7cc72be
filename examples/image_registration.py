"""Align two noisy images, one of which is turned, scaled and shifted.

The mismatch is written with `scipy.ndimage`, and tapelib gives the optimiser its gradient. Blurring
both images at first lets the search see farther.

Usage: python examples/image_registration.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from scipy.optimize import minimize

import tapelib as tl

SIZE = 96
# An angle, a scale, and a shift in tenths of the image.
TRUTH = np.array([0.35, 1.1, 0.5, 0.3])


def moved(image, motion):
    angle, scale, shift = motion[0], motion[1], motion[2:] * SIZE / 10
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    centre = np.full(2, (SIZE - 1) / 2)
    return ndimage.affine_transform(image, matrix, centre - matrix @ centre + shift, mode="nearest")


def mismatch(motion, moving, fixed):
    return np.sum((moved(moving, motion) - fixed) ** 2)


def photographs():
    """Of a slide with thirty cells."""
    random, scene = np.random.default_rng(0), np.zeros((SIZE, SIZE))
    scene[*random.integers(20, SIZE - 20, (2, 30))] = random.uniform(20, 50, 30)
    scene = ndimage.gaussian_filter(scene, 2.5)
    return [image + random.normal(0, 0.02, scene.shape) for image in (scene, moved(scene, TRUTH))]


def main(path="image_registration.png"):
    (moving, fixed), motion = photographs(), np.array([0.0, 1, 0, 0])
    for blur in (6, 3, 1):
        blurred = tuple(ndimage.gaussian_filter(image, blur) for image in (moving, fixed))
        motion = minimize(tl.value_and_grad(mismatch), motion, blurred, "L-BFGS-B", jac=True).x
    for name, numbers in {"found": motion, "truth": TRUTH}.items():
        print(name, *(f"{number:.3f}" for number in numbers))

    figure = Figure(figsize=(8, 4.3), layout="constrained")
    images = {"before": moving, "after": moved(moving, motion)}
    for axes, (title, image) in zip(figure.subplots(1, 2), images.items(), strict=True):
        # Where the green image meets the magenta one, they add up to white.
        axes.imshow(np.clip(np.dstack([fixed, image, fixed]), 0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=120)
    print(f"plot saved to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
