"""Arrays and masks on another grid that covers the same extent, in any number of dimensions."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from PIL import Image

Method = Literal["antialiased", "linear", "cubic"]


def resample(array: np.ndarray, shape: Sequence[int], method: Method) -> np.ndarray:
    """Takes (C, *spatial) to float32 (C, *shape).

    `antialiased` is linear, and averages when it shrinks. `linear` and `cubic` are nnU-Net's splines of order 1 and 3.
    """
    return np.stack([resample_channel(channel, shape, method) for channel in array])


def resample_channel(channel: np.ndarray, shape: Sequence[int], method: Method) -> np.ndarray:
    """`resample` without the channel axis. A float32 array of the right shape is returned as it is."""
    resize = {"antialiased": _antialiased, "linear": _linear, "cubic": _cubic}[method]
    channel, target = channel.astype(np.float32, copy=False), tuple(map(int, shape))
    return channel if channel.shape == target else resize(channel, target)


def resample_mask(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Takes (*spatial) to `shape`. Each pixel gets the label that covers most of it, so outlines stay smooth."""
    if mask.shape == tuple(shape):
        return mask
    centres = [((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(mask.shape, shape, strict=True)]
    nearest, values = mask[np.ix_(*centres)], np.unique(mask)
    # Halving leaves many exact ties. Giving them all to the lowest label would erode every structure.
    shares = (resample_channel(mask == value, shape, "antialiased") + 1e-4 * (nearest == value) for value in values)
    return values[running_argmax(shares, shape, len(values))]


def running_argmax(scores: Iterable[np.ndarray], shape: Sequence[int], count: int) -> np.ndarray:
    """The index of the first highest of `count` arrays, of which only two are in memory at a time."""
    winner, remaining = np.zeros(shape, np.min_scalar_type(count)), iter(scores)
    best = next(remaining)
    for index, score in enumerate(remaining, 1):
        np.maximum(winner, (score > best) * winner.dtype.type(index), out=winner)
        if index < count - 1:
            best = np.maximum(best, score)
    return winner


def _antialiased(channel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if channel.shape == shape:
        return channel
    if channel.ndim == 2:
        return np.array(Image.fromarray(channel).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))
    rows = np.stack([_antialiased(part, shape[1:]).ravel() for part in channel])
    return _antialiased(rows, (shape[0], rows.shape[1])).reshape(shape)


def _linear(channel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, (old, new) in enumerate(zip(channel.shape, shape, strict=True)):
        if new < old:
            position = (np.arange(new) + 0.5) * old / new - 0.5
            below = position.astype(int)
            share = (position - below).astype(np.float32).reshape(-1, *[1] * (channel.ndim - axis - 1))
            channel = channel.take(below, axis) * (1 - share) + channel.take(below + 1, axis) * share
    return _antialiased(channel, shape)  # The two agree wherever an axis grows.


def _cubic(channel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    from skimage.transform import resize

    return resize(channel.astype(float), shape, order=3, mode="edge", anti_aliasing=False).astype(np.float32)
