"""The cases in a source folder: their files, their patients, and which of them are the test part."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from monai_tauflow.data.images import CHANNEL_FILE, PICTURE_ENDINGS, VOLUME_ENDINGS, refuse_volume
from monai_tauflow.data.layouts import Layout
from monai_tauflow.data.masks import case_of
from monai_tauflow.data.messages import some
from monai_tauflow.errors import UserError


@dataclass(frozen=True)
class Case:
    """One image, or its channel files, and its masks or outlines."""

    name: str
    images: list[Path]
    masks: list[Path]


def is_dataset(folder: Path) -> bool:
    return (folder / "dataset.json").is_file() and (folder / "imagesTr").is_dir()


def gather(layout: Layout, source: Path) -> tuple[dict[str, Case], list[str]]:
    """Pairs images with masks by name. Returns the cases, and a line for each file that does not pair."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give the folder that holds files like {layout.expects}.")
    image_files, mask_files = [], []
    for path in sorted(_walk(source)):
        relative = path.relative_to(source).as_posix()
        is_mask = re.fullmatch(layout.masks, relative, re.IGNORECASE)
        is_outline = is_mask and layout.structure and path.suffix.lower() == ".xml"
        if not is_outline and not path.name.lower().endswith(PICTURE_ENDINGS + VOLUME_ENDINGS):
            continue
        if is_mask:
            mask_files.append(path)
        elif re.fullmatch(layout.images, relative, re.IGNORECASE):
            refuse_volume(path)
            image_files.append(path)
    if not image_files:
        raise UserError(f"{source} holds no images in this layout. Give the folder with files like {layout.expects}.")

    stems = {path.stem for path in image_files}
    masks, images = defaultdict(list), defaultdict(list)
    for path in mask_files:
        masks[case_of(path, stems)].append(path)
    for path in image_files:
        channel = CHANNEL_FILE.fullmatch(path.stem)
        images[channel[1] if channel and path.stem not in masks and channel[1] in masks else path.stem].append(path)

    cases, problems, spelt = {}, [], dict[str, Path]()
    for name, paths in sorted(images.items()):
        twin = spelt.setdefault(name.casefold(), paths[0])
        are_channels = [path.stem for path in paths] == [f"{name}_{number:04d}" for number in range(len(paths))]
        if name not in masks:
            problems += [f"{path} has no mask. Add one of the same name, or remove the image." for path in paths]
        elif twin != paths[0] or (len(paths) > 1 and not are_channels):
            problems.append(f"{some(sorted({twin, *paths}))} would all be the case {name}. Give each its own name.")
        else:
            outlines = [path for path in masks[name] if path.suffix.lower() == ".xml"]
            cases[name] = Case(name, paths, outlines or masks[name])
    for name in sorted(set(masks) - set(images)):
        problems += [f"{path} has no image. Add one named {name}, or remove the mask." for path in masks[name]]
    return cases, problems


def _walk(source: Path) -> Iterator[Path]:
    """Every file below `source`, through links, but for hidden ones and data sets converted earlier."""
    for parent, folders, files in os.walk(source, followlinks=True):
        here = Path(parent)
        above = {folder.resolve() for folder in (here, *here.parents)}
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and not is_dataset(here / name) and (here / name).resolve() not in above
        ]
        yield from (here / name for name in files if not name.startswith("."))


def find_file(source: Path, name: str) -> Path | None:
    return next((path for path in _walk(source) if path.name.lower() == name.lower()), None)


def find_patients(cases: Collection[str], rule: str | Path) -> dict[str, str]:
    """Each case's patient, by a regular expression or its first group, or by a CSV file of case and patient."""
    if str(rule).lower().endswith(".csv"):
        if not Path(rule).is_file():
            raise UserError(f"{rule} does not exist. Check the path.")
        rows = [row for row in csv.reader(_lines(Path(rule))) if len(row) > 1]
        listed = {row[0].strip(): row[1].strip() for row in rows}
        listed = {Path(name).stem: patient for name, patient in listed.items()} | listed
        patients = {case: listed.get(case, "") for case in cases}
    else:
        try:
            matches = {case: re.search(str(rule), case) for case in cases}
        except re.error as error:
            raise UserError(f"{rule} is not a regular expression ({error}) or a .csv file. Correct it.") from error
        patients = {case: match[min(1, match.re.groups)] if match else "" for case, match in matches.items()}
    if unknown := [case for case, patient in patients.items() if not patient]:
        raise UserError(f"{rule} gives no patient for {some(unknown)}. Make it cover every case.")
    return patients


def matching(cases: Collection[str], patterns: Sequence[str]) -> set[str]:
    """The cases that have one of these names, or fit one of these shell patterns."""
    return {case for case in cases if any(case == pattern or fnmatchcase(case, pattern) for pattern in patterns)}


def select(groups: Mapping[str, str], choices: Sequence[str | Path]) -> set[str]:
    """The cases that a user names: by case or patient, by pattern, or in a text file with one of those a line."""
    chosen = set()
    for choice in map(str, choices):
        is_list = choice not in groups and not choice.lower().endswith(PICTURE_ENDINGS) and Path(choice).is_file()
        for pattern in _lines(Path(choice)) if is_list else [choice]:
            name = Path(pattern).stem if pattern.lower().endswith(PICTURE_ENDINGS) else pattern
            found = {name} if name in groups else matching(groups, [name]) | {c for c in groups if groups[c] == name}
            if not found:
                raise UserError(f"No case or patient matches {pattern!r}. The cases are named like {min(groups)!r}.")
            chosen |= found
    return chosen


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not a list in plain text. Save the list as UTF-8.") from error
