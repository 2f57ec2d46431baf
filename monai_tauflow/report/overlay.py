"""Masks drawn on their pictures, since a mask of 0 and 1 looks black."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage.color import label2rgb
from skimage.segmentation import find_boundaries

from monai_tauflow.files import whole_or_nothing

COLOURS = ("lime", "cyan", "yellow", "red", "blue", "orange", "magenta")
GAP, CAPTION = 6, 26


def overlay(picture: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """An 8-bit RGB picture, (3, rows, columns), with each class tinted and outlined."""
    colours = np.moveaxis(label2rgb(mask, colors=COLOURS), -1, 0) * 255
    opacity = np.where(find_boundaries(mask, mode="inner"), 1.0, 0.3) * (mask > 0)
    return (picture * (1 - opacity) + colours * opacity).astype(np.uint8)


def write_row(path: Path, named: dict[str, np.ndarray]) -> None:
    """Writes 8-bit RGB pictures of one size side by side, each under its caption."""
    rows, columns = next(iter(named.values())).shape[1:]
    sheet = Image.new("RGB", (len(named) * (columns + GAP) - GAP, rows + CAPTION), "white")
    for index, (caption, picture) in enumerate(named.items()):
        left = index * (columns + GAP)
        sheet.paste(Image.fromarray(np.moveaxis(picture, 0, -1)), (left, CAPTION))
        ImageDraw.Draw(sheet).text((left + 2, 4), caption, "black", font_size=15)
    with whole_or_nothing(path) as scratch:
        sheet.save(scratch)
