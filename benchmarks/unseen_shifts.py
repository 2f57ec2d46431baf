"""Shifts of raw 8-bit pictures, of kinds that the choice of the adaptation's settings never sees.

Their lengths are in 128ths of a picture's side, so that shrinking it to the working size does not undo them.
"""

import numpy as np
from scipy import ndimage

from monai_tauflow.data.resampling import resample


def unit(image: np.ndarray) -> float:
    return float(np.sqrt(image[0].size) / 128)


def noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    grain = rng.normal(0, 0.08, (len(image), *(round(length / unit(image)) for length in image.shape[1:])))
    return image + resample(grain.astype(np.float32), image.shape[1:], "linear")


def blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return ndimage.gaussian_filter(image, rng.uniform(1, 1.5) * unit(image), axes=(1, 2))


def gamma(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return image ** rng.choice([0.5, 2.0])


def stain(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mixes the channels' optical densities."""
    mixing = np.eye(len(image)) + rng.normal(0, 0.2, (len(image), len(image)))
    return np.exp(np.tensordot(mixing, np.log(image + 0.01), 1))


SHIFTS = {"noise": noise, "blur": blur, "gamma": gamma, "stain": stain}


def shift(image: np.ndarray, name: str, rng: np.random.Generator) -> np.ndarray:
    return np.round(255 * np.clip(SHIFTS[name](image.astype(np.float32) / 255, rng), 0, 1)).astype(np.uint8)
