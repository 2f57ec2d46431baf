"""Pairs of predicted and reference masks on disk, read as label indices."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from monai_tauflow.data.dataset import read_description, read_indices
from monai_tauflow.data.images import list_files
from monai_tauflow.data.labels import Labels
from monai_tauflow.data.masks import (
    MANY_CLASSES,
    MaskCode,
    Survey,
    case_of,
    infer_code,
    numbered,
    parse_value,
    read_values,
    spell,
)
from monai_tauflow.data.messages import some
from monai_tauflow.data.parallel import for_each
from monai_tauflow.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pairs:
    """The cases to score.

    Args:
        files: each case's prediction and reference masks.
        code: what the reference's values mean; None where a `dataset.json` says that they are label indices.
        unscored: the number of references without a prediction.
    """

    files: dict[str, tuple[Path, list[Path]]]
    labels: Labels
    code: MaskCode | None
    unscored: int

    @classmethod
    def find(cls, predicted: Path, reference: Path, subset: bool, meaning: str, ignore: str | int | None) -> "Pairs":
        ours = _masks_in(predicted)
        predictions = {path.stem: path for path in ours}
        if twice := [path.stem for path in ours if predictions[path.stem] != path]:
            raise UserError(f"{predicted} holds two predictions for {some(twice)}. Keep one for each case.")
        folder = _mask_folder(reference, set(predictions))
        dataset = folder.absolute().parent
        is_converted = folder.absolute().name.startswith("labels") and (dataset / "dataset.json").is_file()
        references = defaultdict(list)
        for path in _masks_in(folder):
            references[path.stem if is_converted else case_of(path, predictions)].append(path)

        missing = sorted(set(references) - set(predictions))
        if len(missing) == len(references):
            raise UserError(f"No mask in {predicted} is named like one in {folder}: {some(missing, 3)}. Check both.")
        if missing and not subset:
            raise UserError(f"{predicted} has no prediction for {some(missing)}. Predict them, or pass --subset.")
        if extra := sorted(set(predictions) - set(references)):
            log.warning("Not scored, for lack of a reference: %s.", some(extra))
        files = {case: (predictions[case], references[case]) for case in sorted(references) if case in predictions}

        if is_converted:
            if meaning != "auto" or ignore is not None:
                raise UserError(f"{dataset / 'dataset.json'} says what these masks mean. Drop --masks and --ignore.")
            return cls(files, read_description(dataset)[1], None, len(missing))
        paths = {str(path): path for masks in references.values() for path in masks}
        surveys = list(for_each(Survey.of, paths, "Checking").values())
        code = infer_code(surveys, folder, meaning, None if ignore is None else parse_value(ignore))
        if meaning != "foreground":
            code = _widen(code, {case: prediction for case, (prediction, _) in files.items()})
        return cls(files, code.labels, code, len(missing))

    def read(self, case: str) -> tuple[np.ndarray, np.ndarray]:
        """A case's prediction and reference."""
        prediction, references = self.files[case]
        theirs = self.code.read(references) if self.code else read_indices(references[0], self.labels)
        ours = self._read_prediction(prediction)
        if ours.shape != theirs.shape:
            raise UserError(
                f"{prediction} has {ours.shape} pixels, but {references[0]} has {theirs.shape}. Put them on one grid."
            )
        return ours, theirs

    def _read_prediction(self, path: Path) -> np.ndarray:
        """Label indices, or else 0 and 255 for one class, or else the reference's own values."""
        values = read_values(path, bool(self.code and self.code.by_colour))
        if values.max() <= (self.labels.ignore or self.labels.values[-1]):
            return values
        found = set(np.unique(values).tolist())
        if self.labels.values == [0, 1] and found <= {0, 255}:
            return (values > 0).astype(np.uint8)
        if self.code and found <= set(self.code.table):
            return self.code.apply(values)
        raise UserError(
            f"{path} holds the values {some([spell(value) for value in sorted(found)])}, but the reference's labels "
            f"run from 0 to {self.labels.values[-1]}. Save predictions as label indices."
        )


def _masks_in(folder: Path) -> list[Path]:
    if not folder.is_dir() or not (masks := list_files(folder)):
        raise UserError(f"{folder} is not a folder of masks. Give the folder that the mask files are directly in.")
    return masks


def _mask_folder(reference: Path, predicted: set[str]) -> Path:
    """Of a data set, the test labels, or the training labels if only those were predicted."""
    if not (reference / "dataset.json").is_file():
        return reference
    parts = [folder for name in ("labelsTs", "labelsTr") if (folder := reference / name).is_dir()]
    named = [folder for folder in parts if any(path.stem in predicted for path in list_files(folder))]
    return [*named, *parts, reference][0]


def _widen(code: MaskCode, predictions: dict[str, Path]) -> MaskCode:
    """Takes small values as the label indices they are, where the predictions hold classes that no reference does."""
    marks = {value: index for value, index in code.table.items() if index != code.labels.ignore}
    if max(marks, default=0) > MANY_CLASSES or len(set(marks.values())) < len(marks) or marks.get(0) != 0:
        return code
    tops = for_each(lambda path: int(read_values(path).max()), predictions, "Checking").values()
    top = max((top for top in tops if top <= MANY_CLASSES), default=0)
    if top <= code.labels.values[-1]:
        return code
    labels = numbered(max(top, *marks), code.labels.ignore is not None)
    table = {value: value if value in marks else len(labels.values) for value in code.table}
    return replace(code, labels=labels, table=table, rule="label indices")
