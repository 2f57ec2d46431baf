"""From a picture file's bytes to its pixels.

Pixels come as they are stored. An EXIF orientation is never applied, to an image or to a mask: that is nnU-Net's rule,
and it keeps a predicted mask on the grid of its input.
"""

import io
import logging
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from monai_tauflow.errors import UserError

log = logging.getLogger(__name__)

_NOT_FLAT = np.empty((0, 0, 0, 0))


def decode(path: Path, *, indices: bool = False, alpha: bool = False) -> np.ndarray:
    """Returns (channels, rows, columns) in the file's own dtype, whatever its name ends in.

    Args:
        indices: whether a palette picture gives its indices, and not its colours.
        alpha: whether an alpha channel is kept, as the last one.
    """
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path.")
    # Each format has one codec. Pillow alone gives a PNG's palette indices, but it cuts 16-bit colour to 8 bits.
    codecs = [_pillow, _tiff] if indices else [_png, _pillow, _tiff]
    try:
        pixels = np.asarray(
            imagecodecs.imread(path.read_bytes(), list(codecs), path=path, indices=indices, alpha=alpha)
        )
    except ValueError as error:
        raise UserError(
            f"{path} is damaged, or is not a PNG, JPEG, TIFF, BMP, GIF or WebP picture. "
            "This release reads 2D pictures only: save it as one."
        ) from error
    if pixels.ndim > 3:
        raise UserError(f"{path} holds several pages. This release reads 2D pictures only: save each page as a file.")
    return np.atleast_3d(pixels.astype(np.uint8) if pixels.dtype == bool else pixels).transpose(2, 0, 1)


def _png(data: bytes, path: Path, indices: bool, alpha: bool) -> np.ndarray:
    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    return pixels[..., :-1] if pixels.shape[-1] in (2, 4) and not alpha else pixels


def _pillow(data: bytes, path: Path, indices: bool, alpha: bool) -> np.ndarray:
    with Image.open(io.BytesIO(data), formats=["JPEG", "BMP", "GIF", "WEBP", *["PNG"] * indices]) as picture:
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":  # a camera's JPEG carries its previews
            return _NOT_FLAT
        if picture.getexif().get(ExifTags.Base.Orientation, 1) > 1:
            log.warning("%s is tagged as turned. It is read as stored, so its mask must lie that way too.", path)
        to_rgb = (
            picture.mode == "CMYK" or (picture.mode == "P" and not indices) or (picture.mode == "RGBA" and not alpha)
        )
        return np.array(picture.convert("RGB") if to_rgb else picture)


def _tiff(data: bytes, path: Path, indices: bool, alpha: bool) -> np.ndarray:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series, *others = file.series
        page = series.keyframe
        if series.axes not in ("YX", "YXS", "SYX", "CYX") or not all(other.keyframe.is_reduced for other in others):
            return _NOT_FLAT
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            return imagecodecs.tiff_decode(data)  # libtiff turns inks into RGB
        pixels = series.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None and not indices:
            return (page.colormap.T >> 8).astype(np.uint8)[pixels]
        if series.axes[0] != "Y":
            pixels = np.moveaxis(pixels, 0, -1)
        return pixels[..., :-1] if any(page.extrasamples[-1:]) and not alpha else pixels
