"""The distance between the outlines of masks with any number of axes."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree


def hd95(predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float] | None = None) -> float | None:
    """The larger of the two directed 95th percentiles of the distances between the edges of boolean masks.

    If only one mask is empty, it is the image's diagonal, which no distance exceeds. If both are, it is None.
    """
    if not predicted.any() and not reference.any():
        return None
    scale = np.ones(predicted.ndim) if spacing is None else np.asarray(spacing, float)
    if not predicted.any() or not reference.any():
        return float(np.linalg.norm(scale * predicted.shape))
    ours, theirs = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * scale for mask in (predicted, reference))
    return max(float(np.percentile(KDTree(to).query(points)[0], 95)) for points, to in ((ours, theirs), (theirs, ours)))


def without_specks(mask: np.ndarray, smallest: int) -> np.ndarray:
    """A boolean mask without its regions of under `smallest` pixels. Pixels that touch at a corner are connected."""
    if smallest <= 1:
        return mask
    regions, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return mask & (np.bincount(regions.ravel()) >= smallest)[regions]
