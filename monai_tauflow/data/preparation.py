"""From an image's own grid to the network's, and back, as nnU-Net's preprocessor and export do it."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from monai_tauflow.bundle.spec import Normalization, Preparation
from monai_tauflow.data.labels import Labels
from monai_tauflow.data.resampling import resample, resample_channel, resample_mask, running_argmax
from monai_tauflow.errors import UserError

__all__ = ["Placement", "prepare", "prepare_mask", "resample", "resample_mask", "restore"]

SMALLEST_SPREAD = 1e-8


@dataclass(frozen=True)
class Placement:
    """Where a prepared image came from: the part `box` of a grid of `shape`, resampled to `working_shape`."""

    shape: tuple[int, ...]
    box: tuple[slice, ...]
    working_shape: tuple[int, ...]


def prepare(image: np.ndarray, preparation: Preparation) -> tuple[np.ndarray, Placement]:
    """Crops, normalises and resamples (C, *spatial) into a new float32 array."""
    if len(image) != len(preparation.normalization):
        raise UserError(
            f"The image has shape {image.shape}, and the model takes {len(preparation.normalization)} channels. "
            "Put the channels first."
        )
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise UserError("The image holds NaN or infinite values. Replace them with numbers.")
    shape = image.shape[1:]
    box = _nonzero_box(image) if preparation.crop_to_nonzero else tuple(slice(0, length) for length in shape)
    image = image[:, *box]
    working_shape = _working_shape(image.shape[1:], preparation)
    masked = any(entry.scheme == "masked_zscore" for entry in preparation.normalization)
    area = _nonzero_area(image) if masked else None
    channels = [
        resample_channel(_normalize(channel, entry, area), working_shape, preparation.resampling)
        for channel, entry in zip(image, preparation.normalization, strict=True)
    ]
    return np.stack(channels), Placement(shape, box, working_shape)


def prepare_mask(mask: np.ndarray, placement: Placement) -> np.ndarray:
    """Takes a mask (*spatial) to the working grid of the image that it belongs to."""
    return resample_mask(mask[placement.box], placement.working_shape)


def restore(logits: np.ndarray, placement: Placement, labels: Labels) -> np.ndarray:
    """Turns logits (heads, *working_shape) into a mask on the image's own grid. What was cropped is background."""
    mask = np.zeros(placement.shape, np.min_scalar_type(len(labels.values)))
    shape = mask[placement.box].shape
    if labels.has_regions:
        mask[placement.box] = labels.decode(resample(logits, shape, "linear"))
    else:
        # Interpolation is linear, so each class's lead over the background decides as well, with one channel fewer.
        leads = (resample_channel(channel - logits[0], shape, "linear") for channel in logits[1:])
        mask[placement.box] = running_argmax(chain([np.zeros((), np.float32)], leads), shape, len(logits))
    return mask


def _nonzero_box(image: np.ndarray) -> tuple[slice, ...]:
    nonzero = np.asarray(image.any(0))
    axes = set(range(nonzero.ndim))
    # `argmax` finds the first line with content. With none it gives 0, so a blank image is kept whole.
    used = [np.asarray(nonzero.any(tuple(axes - {axis}))) for axis in range(nonzero.ndim)]
    return tuple(slice(int(lines.argmax()), len(lines) - int(lines[::-1].argmax())) for lines in used)


def _nonzero_area(image: np.ndarray) -> np.ndarray:
    nonzero = np.asarray(image.any(0))
    if nonzero.ndim == 2:  # nnU-Net takes a picture for a volume of one slice, in which no hole is enclosed.
        return nonzero
    from scipy.ndimage import binary_fill_holes

    return binary_fill_holes(nonzero)


def _working_shape(shape: tuple[int, ...], preparation: Preparation) -> tuple[int, ...]:
    if preparation.size is not None:
        return tuple(preparation.size)
    if preparation.spacing is None:
        return shape
    return tuple(max(1, round(1 / step * length)) for step, length in zip(preparation.spacing, shape, strict=True))


def _normalize(channel: np.ndarray, normalization: Normalization, area: np.ndarray | None) -> np.ndarray:
    values = channel.astype(np.float32, order="C")
    if normalization.scheme == "masked_zscore":
        if area is not None and area.any():
            values[area] = _normalize(values[area], Normalization("zscore"), None)
        return values
    if normalization.scheme == "zscore":
        values -= values.mean()
        spread = float(np.square(values).mean()) ** 0.5
    elif normalization.scheme == "minmax":
        values -= values.min()
        spread = float(values.max())
    else:
        if normalization.low is not None or normalization.high is not None:
            np.clip(values, normalization.low, normalization.high, out=values)
        values -= normalization.mean
        spread = normalization.std
    values /= max(spread, SMALLEST_SPREAD)
    return values
