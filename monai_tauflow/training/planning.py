"""What the data says about how to train on it. Both hosts plan with these functions."""

import math
from collections.abc import Container, Iterable, Sequence
from itertools import combinations
from typing import TypeVar

import numpy as np

from monai_tauflow.bundle.spec import Normalization, Preparation
from monai_tauflow.data.resampling import resample
from monai_tauflow.training.batches import Augmentation, Case
from monai_tauflow.training.recipe import Recipe

Item = TypeVar("Item")

SAMPLE, CASES_PER_CLASS = 120, 20
WORKING_THICKNESS = 4.5  # working pixels; that of a disc 18 wide, or of a line 9 wide
LEAST_ROOM = 1.5  # structures that could shrink less than this, such as nuclei, keep their resolution
SMALLEST_SIDE = 128
STRIDE = {2: 32, 3: 16}
LARGEST_PATCH = {2: 1024, 3: 128}
CROP_RANGE = {2: (128, 256), 3: (48, 96)}
CROP_PER_THICKNESS = 20
ORIENTED = 0.1


def sample(items: Sequence[Item], count: int = SAMPLE) -> list[Item]:
    """At most `count` items, evenly spread."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)]


def representative(items: Sequence[Item], masks: Iterable[np.ndarray]) -> list[Item]:
    """A sample of `items`, one for each of `masks`, in which no class is too rare to be measured."""
    holders: dict[int, list[int]] = {}
    for index, mask in enumerate(masks):
        for value in np.flatnonzero(np.bincount(mask[mask > 0].astype(int))).tolist():
            holders.setdefault(value, []).append(index)
    chosen = set(sample(range(len(items))))
    for indices in holders.values():
        if len(chosen.intersection(indices)) < CASES_PER_CLASS:
            chosen.update(sample(indices, CASES_PER_CLASS))
    return [items[index] for index in sorted(chosen)]


def thickness(masks: Sequence[np.ndarray], ignore: int | None) -> float:
    """The thinnest class's size in pixels: its area over its outline's length, in the median case. Infinite if none."""
    ratios: dict[int, list[float]] = {}
    for mask in masks:
        mask = np.maximum(mask, 0)
        areas = np.bincount(mask.ravel())
        outlines = np.zeros_like(areas)
        for axis in range(mask.ndim):
            lines = np.moveaxis(mask, axis, 0)
            edges = lines[1:] != lines[:-1]
            outlines += np.bincount(np.concatenate([lines[1:][edges], lines[:-1][edges]]), minlength=len(areas))
        for value in set(np.flatnonzero(outlines).tolist()) - {0, ignore}:
            # Counting pixel edges overstates an outline of random direction by 4/π.
            ratios.setdefault(value, []).append(areas[value] / outlines[value] * 4 / math.pi)
    return min((float(np.median(values)) for values in ratios.values()), default=math.inf)


def choose_scale(masks: Sequence[np.ndarray], ignore: int | None) -> float:
    """By how much pictures shrink, in quarters: as far as their thinnest class allows, and never below 128²."""
    side = float(np.median([mask.size ** (1 / mask.ndim) for mask in masks]))
    room = thickness(masks, ignore) / WORKING_THICKNESS
    return 1.0 if room < LEAST_ROOM else max(1.0, math.floor(4 * min(room, side / SMALLEST_SIDE)) / 4)


def choose_normalization(channels: Sequence[str], cases: Sequence[Case]) -> list[Normalization]:
    """Each image's own z-score, but for the channel names to which nnU-Net gives another meaning."""
    named = {
        "nonorm": Normalization("fixed"),
        "rescale_to_0_1": Normalization("minmax"),
        "rgb_to_0_1": Normalization("fixed", std=255.0),
    }
    chosen = [named.get(name.casefold(), Normalization("zscore")) for name in channels]
    for channel, name in enumerate(channels):
        if name.casefold() == "ct":
            values = np.concatenate([image[channel][mask > 0] for image, mask in cases]).astype(np.float64)
            low, high = np.percentile(values, [0.5, 99.5]).tolist()
            chosen[channel] = Normalization("fixed", float(values.mean()), float(values.std()), low, high)
    return chosen


def choose_preparation(
    channels: Sequence[str], cases: Sequence[Case], ignore: int | None, size: int | None
) -> Preparation:
    """Takes raw cases. `size` fixes the working side, in place of a scale."""
    masks = [mask for _, mask in cases]
    normalization, dims = choose_normalization(channels, cases), masks[0].ndim
    if size is not None:
        return Preparation(normalization, size=[size] * dims)
    return Preparation(normalization, spacing=[choose_scale(masks, ignore)] * dims)


def choose_patch(shapes: Sequence[Sequence[int]] | np.ndarray) -> list[int]:
    """The window for prediction, from working shapes: nine images in ten fit into one, unless they are very large."""
    lengths = np.percentile(shapes, 90, axis=0)
    stride, largest = STRIDE[len(lengths)], LARGEST_PATCH[len(lengths)]
    return [min(largest, max(2, math.ceil(length / stride)) * stride) for length in lengths]


def choose_flips(cases: Sequence[Case], ignore: int | None) -> list[int]:
    """The axes along which the cases have no direction of their own, in their pixels or in where any class lies.

    Along an axis, a thumbnail minus its mirror image is its lean. Tissue on a slide leans any way, so the leans of two
    cases do not correlate. Those of ultrasound frames, or of left kidneys, do. Few cases cannot show that, so two
    classes that always lie in one order forbid the flip as well.
    """
    dims, cases = cases[0][1].ndim, representative(cases, (mask for _, mask in cases))
    values = sorted({int(value) for _, mask in cases for value in np.unique(mask) if value > 0} - {ignore})
    pixels = np.stack([_thumbnail(image) for image, _ in cases])
    classes = [np.stack([_thumbnail((mask == value)[None]) for _, mask in cases]) for value in values]
    return [
        axis
        for axis in range(dims)
        if not (any(_lean_alike(maps, axis + 2) for maps in [pixels, *classes]) or _keep_order(classes, axis + 2))
    ]


def _thumbnail(array: np.ndarray) -> np.ndarray:
    return resample(array.astype(np.float32), (8,) * (array.ndim - 1), "antialiased")


def _keep_order(classes: Sequence[np.ndarray], axis: int) -> bool:
    centres = []
    for maps in classes:
        profiles = np.moveaxis(maps, axis, 1).reshape(len(maps), maps.shape[axis], -1).sum(2)
        mass = profiles.sum(1)
        centres.append(profiles @ np.linspace(0, 1, profiles.shape[1]) / np.where(mass > 0, mass, np.nan))
    gaps = (gap[~np.isnan(gap)] for gap in (first - second for first, second in combinations(centres, 2)))
    return any(len(gap) and abs(np.sign(gap).mean()) >= 0.8 and abs(gap.mean()) > 0.1 for gap in gaps)


def _lean_alike(thumbnails: np.ndarray, axis: int) -> bool:
    leans = (thumbnails - np.flip(thumbnails, axis)).reshape(len(thumbnails), -1)
    sizes = np.linalg.norm(leans, axis=1)
    leans = leans[sizes > 1e-4] / sizes[sizes > 1e-4, None]
    if len(leans) < 2:
        return False
    correlations = (leans @ leans.T)[np.triu_indices(len(leans), 1)]
    return bool(correlations.mean() > max(ORIENTED, 3 * correlations.std() / math.sqrt(len(correlations))))


def choose_augmentation(
    cases: Sequence[Case], ignore: int | None, patch: Sequence[int], recipe: Recipe, allowed: Container[int] = range(3)
) -> Augmentation:
    """Takes cases on the working grid. A crop holds several structures, or most of an image that has a direction."""
    dims, flips = len(patch), [axis for axis in choose_flips(cases, ignore) if axis in allowed]
    if recipe.flips_only:
        return Augmentation([min(length, recipe.size or length) for length in patch], flips)
    free = {dims - 2, dims - 1} <= set(flips)
    (least, most), stride = CROP_RANGE[dims], STRIDE[dims]
    masks = [mask for _, mask in cases]
    wanted = CROP_PER_THICKNESS * thickness(representative(masks, masks), ignore) if free else most
    typical = np.median([mask.shape for mask in masks], axis=0)
    sides = np.minimum(np.clip(wanted, least, most), np.minimum(typical, patch))
    crop = [max(2, round(side / stride)) * stride for side in sides]
    return Augmentation(crop, flips, 180 if free else 15, zoom=1.3, elastic=0.02, intensity=0.15, colour=0.15)
