"""Generated changes of appearance, on which the adaptation's settings are chosen. Training never sees them."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from monai_tauflow.data.resampling import resample

Shift = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def sharpened(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return image + rng.uniform(1.5, 3) * (image - ndimage.uniform_filter(image, 3, axes=range(1, image.ndim)))


def coarse(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Acquired at a lower resolution."""
    small = np.ceil(np.array(image.shape[1:]) / rng.uniform(1.8, 3)).astype(int).tolist()
    return resample(resample(image, small, "antialiased"), image.shape[1:], "linear")


def dead_pixels(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    hit = rng.random(image.shape[1:]) < rng.uniform(0.005, 0.02)
    return np.where(hit, rng.choice([image.min(), image.max()], image.shape[1:]), image)


def shaded(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Unevenly lit, or under a coil's bias field."""
    field = resample(rng.normal(0, 0.35, (1, *[3] * (image.ndim - 1))).astype(np.float32), image.shape[1:], "linear")
    return (image - image.min()) * np.exp(field)


def posterized(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    step = rng.uniform(0.4, 0.8) * image.std() + 1e-6
    return np.round(image / step) * step


SHIFTS: tuple[Shift, ...] = (sharpened, coarse, dead_pixels, shaded, posterized)


def shifted(image: np.ndarray, shift: Shift, rng: np.random.Generator) -> np.ndarray:
    """A prepared image under `shift`, with each channel's mean and deviation restored, as normalisation would."""
    axes, changed = tuple(range(1, image.ndim)), shift(image, rng)
    changed = (changed - changed.mean(axes, keepdims=True)) / (changed.std(axes, keepdims=True) + 1e-6)
    return (changed * image.std(axes, keepdims=True) + image.mean(axes, keepdims=True)).astype(np.float32)
