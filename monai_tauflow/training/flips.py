"""Along which axes a data set may be mirrored."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from monai_tauflow.data.labels import Labels
from monai_tauflow.data.resampling import antialiasing, label_shares, resample
from monai_tauflow.training.batches import Case
from monai_tauflow.training.sampling import representative

SIDE = 8  # of a thumbnail
ORIENTED = 0.1
SLIGHT = 0.3  # across a picture, if no class keeps to one side: a street leans a little, by its rule of the road
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\da-zA-Z_]+")


def choose_flips(cases: Sequence[Case], ignore: int | None) -> list[int]:
    """The axes along which the cases have no direction of their own, in their pixels or in where any class lies.

    Along an axis, a thumbnail minus its mirror image is its lean. Tissue on a slide leans any way, so the leans of two
    cases do not correlate. Those of ultrasound frames, or of left kidneys, do. Few cases cannot show that, so two
    classes that always lie in one order forbid the flip as well.
    """
    dims, cases = cases[0][1].ndim, representative(cases, (mask for _, mask in cases))
    pixels = np.stack([resample(image, (SIDE,) * dims, "antialiased") for image, _ in cases])
    by_value: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((len(cases), 1, *(SIDE,) * dims), np.float32))
    for row, (_, mask) in enumerate(cases):
        for value, box, share in label_shares(mask, [antialiasing(length, SIDE) for length in mask.shape]):
            by_value[value][row, 0][box] = share
    classes = [maps for value, maps in by_value.items() if value != ignore]
    limits = [ORIENTED] * dims
    if dims == 2 and not any(_one_way(_centres(maps, 3) - 0.5) for maps in classes):
        limits[1] = SLIGHT
    return [
        axis
        for axis, limit in enumerate(limits)
        if not any(_lean_alike(maps, axis + 2, limit) for maps in [pixels, *classes])
        and not _keep_order(classes, axis + 2)
    ]


def has_sides(names: Iterable[str]) -> bool:
    """Whether two labels are named alike but for left and right, as `left kidney` and `RightKidney`, or `Lung_L`."""
    sides = defaultdict(set)
    for name in names:
        words = [word.lower() for word in WORD.findall(name)]
        for index, word in enumerate(words):
            if word in ("left", "right", "lt", "rt", "l", "r", "lh", "rh"):
                sides[frozenset(words[:index] + words[index + 1 :])].add(word[0])
    return any(len(found) == 2 for found in sides.values())


def allowed_flips(labels: Labels, dims: int, left_right: int | None) -> list[int]:
    """Paired labels forbid the flip along the axis `left_right`; or every flip, if it is not known which that is."""
    paired = has_sides(labels.foreground)
    return [axis for axis in range(dims) if not paired or left_right not in (None, axis)]


def _keep_order(classes: Sequence[np.ndarray], axis: int) -> bool:
    centres = [_centres(maps, axis) for maps in classes]
    return any(_one_way(first - second) for first, second in combinations(centres, 2))


def _centres(maps: np.ndarray, axis: int) -> np.ndarray:
    """Where a class lies in each case, from 0 to 1. NaN where it is absent."""
    profiles = np.moveaxis(maps, axis, 1).reshape(len(maps), maps.shape[axis], -1).sum(2)
    mass = profiles.sum(1)
    return profiles @ np.linspace(0, 1, profiles.shape[1]) / np.where(mass > 0, mass, np.nan)


def _one_way(gaps: np.ndarray) -> bool:
    """Whether nine in ten have one sign, and their mean is not small."""
    gaps = gaps[~np.isnan(gaps)]
    return bool(len(gaps) and abs(np.sign(gaps).mean()) >= 0.8 and abs(gaps.mean()) > 0.1)


def _lean_alike(thumbnails: np.ndarray, axis: int, limit: float) -> bool:
    leans = (thumbnails - np.flip(thumbnails, axis)).reshape(len(thumbnails), -1)
    sizes = np.linalg.norm(leans, axis=1)
    leans = leans[sizes > 1e-4] / sizes[sizes > 1e-4, None]
    if len(leans) < 2:
        return False
    correlations = (leans @ leans.T)[np.triu_indices(len(leans), 1)]
    return bool(correlations.mean() > max(limit, 3 * correlations.std() / math.sqrt(len(correlations))))
