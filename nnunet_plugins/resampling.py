"""Our resampling, in the form that nnU-Net's plans can name."""

from collections.abc import Sequence

import numpy as np

from monai_tauflow.data.resampling import resample, resample_mask


def resample_antialiased(
    data: np.ndarray,
    new_shape: Sequence[int],
    current_spacing: Sequence[float],
    new_spacing: Sequence[float],
    is_seg: bool = False,
) -> np.ndarray:
    """Takes an image or its masks, (channels, *spatial), to `new_shape`. The shapes say all that the spacings do."""
    if is_seg:
        return np.stack([resample_mask(mask, new_shape) for mask in data])
    return resample(data, new_shape, "antialiased")
