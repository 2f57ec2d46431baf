"""Finding and reading images, and writing masks. An image is (channels, rows, columns), a mask (rows, columns)."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from monai_tauflow.data.decoding import decode
from monai_tauflow.errors import UserError
from monai_tauflow.files import whole_or_nothing

PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp")
VOLUME_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".dcm", ".dicom")
TINT = 0.03  # the share of its range by which the channels of a grey picture may differ
LUMA = np.array([0.299, 0.587, 0.114])
CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")


def read_image(paths: Sequence[Path], channels: int | None = None) -> np.ndarray:
    """Reads one case, from one file or from its channel files in order, in the files' own dtype.

    Alpha is dropped, unless `channels` is 2 or 4 and needs it. With `channels`, grey is repeated to RGB, and grey
    that was saved as RGB is reduced, also if tinted or marked in colour; any other mismatch is an error.
    """
    parts = [decode(Path(path), alpha=len(paths) == 1 and channels in (2, 4)) for path in paths]
    if len({part.shape[1:] for part in parts}) > 1:
        raise UserError(f"The channel files {', '.join(map(str, paths))} differ in size. Put them on one grid.")
    if len(parts) > 1 and channels in (None, len(parts)):
        parts = [part[:1] if is_grey(part) else part for part in parts]
    image = np.ascontiguousarray(np.concatenate(parts))
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise UserError(f"{paths[0]} has pixels that are NaN or infinite. Replace them with numbers.")
    if channels in (None, len(image)):
        return image
    if channels == 3 and len(image) == 1:
        return image.repeat(3, axis=0)
    if channels == 1 and len(parts) == 1 and is_grey(image):
        return image[:1]
    if (
        channels == 1
        and len(parts) == 1
        and len(image) == 3
        and np.median(np.ptp(image, axis=0)) <= TINT * np.ptp(image)
    ):
        luminance = np.tensordot(LUMA, image, 1)[None]
        return (luminance if image.dtype.kind == "f" else luminance.round()).astype(image.dtype)
    raise UserError(f"{paths[0]} has {len(image)} channel(s), not {channels}. Give images like the training images.")


def is_grey(image: np.ndarray) -> bool:
    """Whether an image has one channel, or three equal ones."""
    return len(image) == 1 or (len(image) == 3 and bool((image[1:] == image[0]).all()))


def write_picture(path: Path, image: np.ndarray) -> None:
    """Writes one or three channels without loss: as TIFF if `path` ends in .tif, and otherwise as PNG."""
    pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels, photometric="minisblack" if len(image) == 1 else "rgb", compression="zlib")
    else:
        Image.fromarray(pixels).save(path, "PNG", compress_level=1)


def write_mask(path: Path, mask: np.ndarray) -> None:
    """Writes label indices, in 8 bits where they fit. The file appears whole or not at all."""
    with whole_or_nothing(path) as scratch:
        write_picture(scratch, mask.astype(np.uint8 if mask.max() < 256 else np.uint16)[None])


def list_files(folder: Path, endings: tuple[str, ...] = PICTURE_ENDINGS) -> list[Path]:
    """The files of these kinds directly in a folder, by name, without hidden ones. A volume is an error."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    for path in files:
        refuse_volume(path)
    return [path for path in files if path.name.lower().endswith(endings)]


def find_cases(inputs: Sequence[Path], channels: int | None = None) -> dict[str, list[Path]]:
    """Names the cases in some files and folders, and gives each one's files.

    A case is named after its file. `NAME_0000`, alone or with the rest of `channels` grey files that count on from it,
    is nnU-Net's case NAME; other numbered files stay cases of their own. Cases that would share a name get their
    ending, then their folder, then a number added to it.
    """
    files: dict[Path, Path] = {}
    for given in map(Path, inputs):
        if not given.exists():
            raise UserError(f"{given} does not exist. Check the path.")
        refuse_volume(given)
        found = list_files(given) if given.is_dir() else [given]
        if not found:
            raise UserError(f"{given} holds no pictures. Name the folder that the image files are directly in.")
        files |= {path.parent.resolve() / path.name: path for path in found}
    return _name_apart(_join_channels(list(files.values()), channels))


def refuse_volume(path: Path) -> None:
    if path.name.lower().endswith(VOLUME_ENDINGS):
        raise UserError(f"{path} is in a volume format. This release reads 2D pictures only: save it as PNG or TIFF.")


def _join_channels(files: list[Path], channels: int | None) -> list[tuple[str, list[Path]]]:
    cases = []
    numbered: dict[tuple[str, Path, str], dict[int, Path]] = defaultdict(dict)
    for path in files:
        if match := CHANNEL_FILE.fullmatch(path.stem):
            numbered[match[1], path.parent.resolve(), path.suffix][int(match[2])] = path
        else:
            cases.append((path.stem, [path]))

    partial, joined = [], False
    for (name, *_), run in numbered.items():
        paths = [run[number] for number in sorted(run)]
        from_zero = max(run) == len(run) - 1
        if from_zero and len(run) > 1 and channels in (None, len(run)) and is_grey(decode(paths[0])):
            cases.append((name, paths))
            joined = True
            continue
        cases += [(name if from_zero and len(run) == 1 else path.stem, [path]) for path in paths]
        if channels and len(run) < channels and max(run) < channels:
            partial.append(paths[0])
    if joined and (lacking := [str(path) for path in partial if is_grey(decode(path))]):
        raise UserError(f"Channel files are missing beside {', '.join(lacking)}. Give each case all {channels}.")
    return cases


def _name_apart(cases: list[tuple[str, list[Path]]]) -> dict[str, list[Path]]:
    names = [name for name, _ in cases]
    for mark in (lambda path: path.suffix[1:], lambda path: path.parent.resolve().name):
        marks = defaultdict(set)
        for name, (_, paths) in zip(names, cases, strict=True):
            marks[name.casefold()].add(mark(paths[0]))
        names = [
            f"{name}_{mark(paths[0])}" if len(marks[name.casefold()]) > 1 else name
            for name, (_, paths) in zip(names, cases, strict=True)
        ]
    taken = Counter(name.casefold() for name in names)
    named = {}
    for name, (_, paths) in zip(names, cases, strict=True):
        unique, number = name, 0
        while taken[unique.casefold()] > (unique == name):
            number += 1
            unique = f"{name}_{number}"
        taken[unique.casefold()] += unique != name
        named[unique] = paths
    return dict(sorted(named.items()))
