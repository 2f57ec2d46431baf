"""Cutting a prepared image into nnU-Net's windows, and blending their logits as nnU-Net does."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, combinations, product

import numpy as np

from monai_tauflow.bundle.spec import Tiling

BATCH_PIXELS = 2**19


class Tiles:
    """One case's windows, each in every flip. Iterating yields batches (N, C, *patch), and can be repeated.

    Args:
        image: a prepared image, (C, *spatial).
        batch_pixels: the most pixels in a batch, which always holds at least one tile.
    """

    def __init__(self, image: np.ndarray, tiling: Tiling, batch_pixels: int = BATCH_PIXELS) -> None:
        shape, self.patch = image.shape[1:], tiling.patch
        missing = [max(0, size - length) for size, length in zip(self.patch, shape, strict=True)]
        self.image = np.pad(image, [(0, 0), *((n // 2, n - n // 2) for n in missing)]) if any(missing) else image
        self.unpadded = tuple(slice(n // 2, n // 2 + length) for n, length in zip(missing, shape, strict=True))
        spans = [
            [slice(start, start + size) for start in window_starts(length, size, tiling.overlap)]
            for length, size in zip(self.image.shape[1:], self.patch, strict=True)
        ]
        self.windows = list(product(*spans))
        axes = [axis + 1 for axis in tiling.flips]
        self.flips = [chosen for count in range(len(axes) + 1) for chosen in combinations(axes, count)]
        self.batch_size = max(1, batch_pixels // math.prod(self.patch))

    def __iter__(self) -> Iterator[np.ndarray]:
        views = [np.flip(self.image[:, *window], axes) for window, axes in product(self.windows, self.flips)]
        for first in range(0, len(views), self.batch_size):
            yield np.stack(views[first : first + self.batch_size])

    def overview(self, most_pixels: int) -> np.ndarray:
        """The case as a batch: the unpadded image or, if that has too many pixels, windows from all over it."""
        if math.prod(self.image.shape[1:]) <= most_pixels:
            return self.image[None, :, *self.unpadded]
        count = min(len(self.windows), max(1, most_pixels // math.prod(self.patch)))
        chosen = np.random.default_rng(0).choice(len(self.windows), count, replace=False)
        return np.stack([self.image[:, *self.windows[index]] for index in chosen])

    def merge(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """Turns the logits of each batch, in order, into the image's: (heads, *spatial)."""
        tiles = chain.from_iterable(batches)
        sums = (reduce(np.add, (np.flip(next(tiles), axes) for axes in self.flips)) for _ in self.windows)
        if len(self.windows) == 1:
            return next(sums)[:, *self.unpadded] / len(self.flips)
        weights, shape = gaussian_weights(self.patch), self.image.shape[1:]
        coverage = np.zeros(shape, np.float32)
        for index, (window, logits) in enumerate(zip(self.windows, sums, strict=True)):
            if index == 0:
                total = np.zeros((len(logits), *shape), np.float32)
            total[:, *window] += logits * weights
            coverage[window] += weights
        total /= coverage * len(self.flips)
        return total[:, *self.unpadded]


def window_starts(length: int, size: int, overlap: float) -> list[int]:
    """The fewest evenly spread windows that run from end to end and share at least `overlap` of their `size`."""
    gaps = math.ceil((length - size) / (size * (1 - overlap)))
    return [round((length - size) / gaps * index) for index in range(gaps + 1)] if gaps else [0]


def gaussian_weights(patch: Sequence[int]) -> np.ndarray:
    """1 at the centre of a window, falling with a deviation of an eighth of each side."""
    profiles = [np.exp(-0.5 * ((np.arange(size) - size // 2) / (size / 8)) ** 2).astype(np.float32) for size in patch]
    return reduce(np.multiply.outer, profiles)
