"""From a folder of images and masks to a data set in nnU-Net's raw format."""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from monai_tauflow.data.dataset import DATASET_NAME
from monai_tauflow.data.images import is_grey, read_image, write_picture
from monai_tauflow.data.labels import Labels
from monai_tauflow.data.layouts import LAYOUTS, Layout
from monai_tauflow.data.masks import MaskCode, Survey, infer_code, parse_value, spell
from monai_tauflow.data.messages import some
from monai_tauflow.data.parallel import for_each
from monai_tauflow.data.polygons import fill_outlines, read_outlines
from monai_tauflow.data.sources import Case, find_file, find_patients, gather, is_dataset, matching, select
from monai_tauflow.data.splits import make_folds
from monai_tauflow.errors import UserError
from monai_tauflow.files import is_occupied, refuse_to_overwrite, whole_or_nothing, write_json

log = logging.getLogger(__name__)

_PARTS = {"imagesTr", "labelsTr", "imagesTs", "labelsTs", "dataset.json", "splits_final.json"}


@dataclass(frozen=True)
class _Findings:
    """What a first look at a case shows. Grey that was saved as RGB counts as one channel."""

    channels: int
    dtype: np.dtype
    digest: bytes
    masks: list[Survey]


def convert(
    layout: str,
    source: Path | str,
    out: Path | str | None = None,
    *,
    test: Sequence[str | Path] | None = None,
    train: Sequence[str | Path] | None = None,
    patients: str | Path | None = None,
    masks: str = "auto",
    ignore: str | int | None = None,
    normals: bool = False,
    overwrite: bool = False,
) -> Path:
    """Writes a raw data set, whole or not at all, and returns its folder.

    Args:
        layout: a key of `LAYOUTS`.
        out: by default, a folder with a free ID under `nnUNet_raw`.
        test: the test cases, in place of the layout's own: names, patients, shell patterns or list files.
        train: the training cases, likewise. The others are the test part, unless `test` names it.
        patients: a regular expression that finds the patient in a case's name, or a CSV file of case and patient.
        masks: `foreground` or `classes`, for masks whose values could mean either.
        ignore: the mask value that marks pixels without a label.
        normals: whether cases that the layout knows to have no finding are included.
    """
    if layout not in LAYOUTS:
        raise UserError(f"There is no layout {layout!r}. Choose from {', '.join(LAYOUTS)}.")
    plan, source = LAYOUTS[layout], Path(source)
    ignored = None if ignore is None else parse_value(ignore)
    if plan.structure and (masks == "classes" or ignored is not None):
        raise UserError(f"The masks of {plan.title} hold one class. Drop --masks and --ignore.")
    title = plan.title or re.sub(r"\W+", "", source.resolve().name) or "Images"
    out = _free_folder(title) if out is None else Path(out)
    cases, problems = gather(plan, source)
    _check_destination(out, source, cases, overwrite)

    if not normals and (left_out := matching(cases, plan.normals)):
        log.info("Leaving out %d images without a finding; --normals includes them.", len(left_out))
        cases = {name: case for name, case in cases.items() if name not in left_out}
    rule = patients or plan.patients
    if not rule and plan.patient_table and not (rule := find_file(source, plan.patient_table)):
        log.warning("%s has no %s, so a fold may split a patient.", source, plan.patient_table)
    groups = {name: name for name in cases}
    try:
        groups = find_patients(cases, rule) if rule else groups
        training, testing = _divide(plan, groups, train, test)
        cases = {name: case for name, case in cases.items() if name in training | testing}
    except UserError as error:
        problems += [str(error)] if cases or not problems else []
    found = for_each(_examine, cases, "Checking", problems)

    if not rule:
        groups = _group_copies(found)
        tested = {groups[name] for name in testing}
        if copies := sorted(name for name in training if groups[name] in tested):
            log.info("Moving %s to the test part, which holds the same picture.", some(copies))
            training, testing = training - set(copies), testing | set(copies)
    if not training:
        raise UserError(f"{source} leaves no cases to train on. Name fewer with --test; --test alone names none.")
    if shared := {groups[name] for name in training} & {groups[name] for name in testing}:
        log.warning("%d patient(s) have cases in both the training and the test part.", len(shared))

    channels = plan.channels or _channel_names(cases, found)
    surveys = [survey for findings in found.values() for survey in findings.masks]
    if surveys and not any(max(survey.by_colour.areas) or max(survey.by_index.areas) for survey in surveys):
        raise UserError(f"Every mask in {source} is empty, so there is nothing to learn. Check how they were saved.")
    code = infer_code(surveys, source, "foreground" if plan.structure else masks, ignored)
    labels = Labels({"background": 0, plan.structure: 1}) if plan.structure else code.labels
    ending = ".png" if all(findings.dtype == np.uint8 for findings in found.values()) else ".tif"
    if len(kinds := sorted({findings.dtype.name for findings in found.values()})) > 1:
        log.warning("The images mix %s pixels. Their values are kept as they are.", " and ".join(kinds))

    description = {
        "name": title,
        "channel_names": dict(enumerate(channels)),
        "labels": labels.names,
        "numTraining": len(training),
        "file_ending": ending,
        "overwrite_image_reader_writer": "NaturalImage2DIO",
        "reference": plan.credit,
        "licence": plan.terms,
        "mask_rule": code.rule,
        "mask_values": {spell(value): index for value, index in code.table.items()},
        "groups": {name: groups[name] for name in cases},
    }
    with whole_or_nothing(out) as folder:
        folder.mkdir()
        write = partial(_write, folder=folder, testing=testing, channels=len(channels), code=code, ending=ending)
        for_each(write, cases, "Writing")
        write_json(folder / "dataset.json", description)
        if folds := make_folds({name: groups[name] for name in training}):
            write_json(folder / "splits_final.json", folds)
    log.info("Masks: %s.", code.rule if surveys else "filled from the outlines")
    log.info("Channels: %s. Classes: %s.", ", ".join(channels), some(list(labels.foreground), 12))
    log.info("Wrote %d training and %d test cases to %s", len(training), len(testing), out)
    return out


def _free_folder(title: str) -> Path:
    roots = {kind: os.environ.get(f"nnUNet_{kind}") for kind in ("raw", "preprocessed", "results")}
    if not roots["raw"]:
        raise UserError("There is nowhere to write the data set. Pass --out FOLDER, or set nnUNet_raw.")
    names = [path.name for root in roots.values() if root for path in Path(root).glob("Dataset*")]
    taken = {int(match[1]) for match in map(DATASET_NAME.fullmatch, names) if match}
    return Path(roots["raw"]) / f"Dataset{min(set(range(1, len(taken) + 2)) - taken):03d}_{title}"


def _check_destination(out: Path, source: Path, cases: Mapping[str, Case], overwrite: bool) -> None:
    if not is_occupied(out):
        return
    inputs = [source, *(path for case in cases.values() for path in (*case.images, *case.masks))]
    if any(path.resolve().is_relative_to(out.resolve()) for path in inputs):
        raise UserError(f"{out} holds the source files, which are never replaced. Choose another --out.")
    if not is_dataset(out):
        raise UserError(f"{out} exists and is not a data set, so it is never replaced. Choose another --out.")
    refuse_to_overwrite(out, overwrite)
    if others := sorted({path.name for path in out.iterdir()} - _PARTS - {".DS_Store", "Thumbs.db", "desktop.ini"}):
        raise UserError(f"{out} also holds {some(others)}, which would be lost. Move that, or choose another --out.")


def _divide(
    plan: Layout, groups: dict[str, str], train: Sequence[str | Path] | None, test: Sequence[str | Path] | None
) -> tuple[set[str], set[str]]:
    """The training and the test cases."""
    if test is not None:
        testing = select(groups, test)
    elif train is not None:
        testing = set(groups) - select(groups, train)
    elif plan.test_every and len(set(groups.values())) > 1:
        chosen = set(sorted(set(groups.values()))[:: plan.test_every])
        testing = {name for name, group in groups.items() if group in chosen}
    else:
        testing = matching(groups, plan.test)
    training = set(groups) - testing if train is None else select(groups, train)
    if both := sorted(training & testing):
        raise UserError(f"--train and --test both name {some(both)}. Put each case in one part.")
    return training, testing


def _examine(case: Case) -> _Findings:
    image = read_image(case.images)
    image = image[:1] if len(case.images) == 1 and is_grey(image) else image
    surveys = []
    for path in case.masks:
        if path.suffix.lower() == ".xml":
            read_outlines(path)
        else:
            surveys.append(Survey.of(path))
    if misfits := [f"{mask.path} has {mask.shape}" for mask in surveys if mask.shape != image.shape[1:]]:
        raise UserError(f"{case.images[0]} has {image.shape[1:]} pixels, but {some(misfits)}. Put them on one grid.")
    return _Findings(len(image), image.dtype, hashlib.sha1(image.data, usedforsecurity=False).digest(), surveys)


def _group_copies(found: Mapping[str, _Findings]) -> dict[str, str]:
    """Groups the cases that show the very same picture, under the first one's name."""
    first: dict[bytes, str] = {}
    return {name: first.setdefault(findings.digest, name) for name, findings in found.items()}


def _channel_names(cases: Mapping[str, Case], found: Mapping[str, _Findings]) -> tuple[str, ...]:
    kinds = defaultdict(list)
    for name, findings in found.items():
        kinds[findings.channels, len(cases[name].images)].append(name)
    if set(kinds) <= {(1, 1), (3, 1)}:
        return ("R", "G", "B") if (3, 1) in kinds else ("grey",)
    if len(kinds) > 1:
        lines = [f"{count} in {files} file(s) for {some(names)}" for (count, files), names in kinds.items()]
        raise UserError(f"The cases differ in their channels: {'; '.join(lines)}. Give every case the same ones.")
    return tuple(f"channel_{number}" for number in range(next(iter(kinds))[0]))


def _write(case: Case, folder: Path, testing: set[str], channels: int, code: MaskCode, ending: str) -> None:
    image = read_image(case.images, channels)
    if case.masks[0].suffix.lower() == ".xml":
        mask = fill_outlines([outline for path in case.masks for outline in read_outlines(path)], image.shape[1:])
    else:
        mask = code.read(case.masks)
    part = "Ts" if case.name in testing else "Tr"
    for kind in ("images", "labels"):
        (folder / f"{kind}{part}").mkdir(exist_ok=True)
    files = [image] if channels == 3 and len(case.images) == 1 else list(image[:, None])
    for number, pixels in enumerate(files):
        write_picture(folder / f"images{part}" / f"{case.name}_{number:04d}{ending}", pixels)
    write_picture(folder / f"labels{part}" / f"{case.name}{ending}", mask[None])
