"""Generated pictures that look like stained tissue, for trying the package without any data.

The class is the gland: a ring of nuclei and cytoplasm around a pale lumen. The stroma holds nuclei, pale gaps and
patches of the same colours, so that shape tells a gland apart where brightness does not.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_tauflow.data.images import write_mask, write_picture

# The optical density of each stain in red, green and blue.
HAEMATOXYLIN = np.array([0.65, 0.80, 0.28])
EOSIN = np.array([0.09, 0.80, 0.32])


def generate(rng: np.random.Generator, shape: tuple[int, int] = (192, 256)) -> tuple[np.ndarray, np.ndarray]:
    """An RGB picture, uint8 of shape (3, *shape), and its mask of 0 and 1."""
    radius = float(np.clip(min(shape) / 6.5, 7, 34))
    grid = np.indices(shape, dtype=np.float32)
    warped = grid + 0.13 * radius * np.stack([_noise(rng, shape, 1.1 * radius) for _ in range(2)])
    shapes = _scatter(rng, warped, radius)
    is_gland = np.arange(len(shapes)) % 4 != 2
    outside = np.full(shape, 9.0)
    glands = np.min([outside, *shapes[is_gland]], axis=0)
    gaps = np.min([outside, *shapes[~is_gland]], axis=0)
    mask = glands < 1

    wall = _below(glands, 1)
    lumen = _below(glands + 0.05 * _noise(rng, shape, 5), rng.uniform(0.3, 0.48))
    gap = _below(gaps + 0.1 * _noise(rng, shape, 8), 0.55)
    fibres = np.abs(np.sin(9 * np.minimum(glands, gaps) + 2.5 * _noise(rng, shape, 14)))
    crowded = _below(-_noise(rng, shape, 1.3 * radius), -0.8)
    stroma_eosin = 0.30 + 0.30 * fibres + 0.06 * _noise(rng, shape, 20)
    vacuoles = _below(-_noise(rng, shape, 4), -0.6) * _below(glands, 0.7)
    eosin = (1 - wall) * stroma_eosin + wall * (0.42 - 0.26 * vacuoles)
    haematoxylin = (1 - wall) * (0.08 + 0.24 * crowded) + wall * (0.34 - 0.22 * vacuoles)

    lining = (glands > 0.76) & (glands < 0.9)
    seeds = rng.random(shape) < np.where(mask, 0.075 * lining, 0.005 + 0.02 * crowded)
    nuclei = 1 - _below(ndimage.gaussian_filter(seeds.astype(np.float32), 1.5) / 0.035, 1, softness=0.2)
    haematoxylin += nuclei * (0.85 + 0.16 * _noise(rng, shape, 2))

    tissue = 1 - 0.92 * np.maximum(lumen, gap)
    density = sum(
        np.multiply.outer(stain * rng.uniform(0.8, 1.2) * rng.uniform(0.9, 1.1, 3), amount * tissue)
        for stain, amount in ((HAEMATOXYLIN, haematoxylin), (EOSIN, eosin))
    )
    light = 248 * np.exp(-1.15 * density * (1 + 0.07 * _noise(rng, shape, 1.5))) + rng.normal(0, 2, (3, *shape))
    return light.clip(0, 255).astype(np.uint8), mask.astype(np.uint8)


def write_folder(folder: Path, count: int, seed: int, shape: tuple[int, int] = (192, 256)) -> None:
    """Writes `count` pictures to `folder/images`, and their masks to `folder/masks`."""
    rng = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image, mask = generate(rng, shape)
        write_picture(folder / "images" / f"tissue_{number:03d}.png", image)
        write_mask(folder / "masks" / f"tissue_{number:03d}.png", mask)


def _noise(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Smooth noise of unit deviation, with features about `scale` pixels across."""
    waves = ndimage.fourier_gaussian(np.fft.rfft2(rng.standard_normal(shape)), scale / 2, n=shape[1])
    field = np.fft.irfft2(waves, shape)
    return (field - field.mean()) / (field.std() + 1e-9)


def _below(field: np.ndarray, level: float, softness: float = 0.04) -> np.ndarray:
    """A soft step: 1 where `field` is well below `level`, 0 where it is well above."""
    return 0.5 - 0.5 * np.tanh((field - level) / softness)


def _scatter(rng: np.random.Generator, grid: np.ndarray, radius: float) -> np.ndarray:
    """Ellipses that do not touch, each as a map of the distance from its centre, which is 1 on its edge."""
    shape = grid.shape[1:]
    wanted = max(1, round(rng.uniform(0.13, 0.19) * np.prod(shape) / radius**2))
    taken, ellipses = np.zeros(shape, bool), []
    for _ in range(8 * wanted):
        row, column = (int(rng.integers(side)) for side in shape)
        if taken[row, column]:
            continue
        down, across = grid - grid[:, row, column, None, None]
        size, stretch, angle = radius * rng.uniform(0.6, 1.15), rng.uniform(1, 1.4), rng.uniform(0, np.pi)
        along, aside = down * np.cos(angle) + across * np.sin(angle), across * np.cos(angle) - down * np.sin(angle)
        distance = np.hypot(along / stretch, aside * stretch**0.5).astype(np.float32) / size
        if not (taken & (distance < 1)).any():
            taken |= distance < 1.15
            ellipses.append(distance)
        if len(ellipses) == wanted:
            break
    return np.stack(ellipses)
