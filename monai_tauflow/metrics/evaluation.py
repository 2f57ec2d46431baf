"""Scores for a folder of predictions, under a named protocol."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_tauflow.data.labels import Labels
from monai_tauflow.data.parallel import for_each
from monai_tauflow.errors import UserError
from monai_tauflow.metrics.overlap import by_class, dice, iou, mean_of
from monai_tauflow.metrics.pairs import Pairs
from monai_tauflow.metrics.surface import hd95, without_specks

METRICS = ("dice", "iou", "hd95")


def evaluate(
    predicted: Path | str,
    reference: Path | str,
    size: int | None = None,
    *,
    min_region: int = 0,
    subset: bool = False,
    masks: str = "auto",
    ignore: str | int | None = None,
) -> dict[str, Any]:
    """Returns `mean`, `classes`, `cases` and `protocol`, ready for JSON. A score that does not apply is None.

    Args:
        predicted: a folder of masks, named after their cases.
        reference: a folder of masks, or a raw data set.
        size: the side of the square to which both masks are resized first.
        min_region: regions of fewer pixels are removed from both masks, for HD95 alone.
        subset: whether references without a prediction are passed over, and not an error.
        masks: as in `convert`, for references outside a data set. So is `ignore`.
    """
    if (size is not None and size < 1) or min_region < 0:
        raise UserError("--size must be 1 or more, and --min-region 0 or more.")
    pairs = Pairs.find(Path(predicted), Path(reference), subset, masks, ignore)
    cases = for_each(
        lambda case: score_case(*pairs.read(case), pairs.labels, size, min_region),
        {case: case for case in pairs.files},
        "Scoring",
    )
    classes = {name: _summarise([case[name] for case in cases.values()]) for name in pairs.labels.foreground}
    return {
        "mean": {metric: mean_of(scores[metric] for scores in classes.values()) for metric in METRICS},
        "classes": classes,
        "cases": cases,
        "protocol": {
            "name": f"per case, at {size}×{size}" if size else "per case, at native size",
            "size": size,
            "resizing": "both masks, bilinear without antialiasing, threshold one half" if size else None,
            "averaging": "over cases, then over classes, without the background",
            "hd95_unit": "pixels",
            "hd95_min_region": min_region,
            "absent_from_one": "Dice and IoU are 0, and HD95 is the image's diagonal",
            "absent_from_both": "not applicable, and left out of the means",
            "reference_values": pairs.code.rule if pairs.code else "the labels of dataset.json",
            "references_not_scored": pairs.unscored,
        },
    }


def score_case(
    predicted: np.ndarray, reference: np.ndarray, labels: Labels, size: int | None = None, min_region: int = 0
) -> dict[str, dict[str, Any]]:
    """Each class's scores, and its pixels in the prediction, in the reference and in both."""
    scores = {}
    for name, ours, theirs in by_class(predicted, reference, labels):
        if size:
            ours, theirs = resize(ours, (size, size)), resize(theirs, (size, size))
        scores[name] = {
            "dice": dice(ours, theirs),
            "iou": iou(ours, theirs),
            "hd95": hd95(without_specks(ours, min_region), without_specks(theirs, min_region)),
            "predicted": int(ours.sum()),
            "reference": int(theirs.sum()),
            "overlap": int((ours & theirs).sum()),
        }
    return scores


def resize(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resizes a boolean mask's last axes linearly, without antialiasing. One half or more is in the mask."""
    values = mask
    for axis, new in enumerate(shape, mask.ndim - len(shape)):
        old = mask.shape[axis]
        position = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        low = position.astype(int)
        weight = (position - low).reshape(-1, *[1] * (mask.ndim - 1 - axis))
        values = values.take(low, axis) * (1 - weight) + values.take(np.minimum(low + 1, old - 1), axis) * weight
    return values >= 0.5 - 1e-9


def _summarise(cases: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    overlap = sum(case["overlap"] for case in cases)
    total = sum(case["predicted"] + case["reference"] for case in cases)
    return {
        **{metric: mean_of(case[metric] for case in cases) for metric in METRICS},
        "pooled_dice": 2 * overlap / total if total else None,
        "pooled_iou": overlap / (total - overlap) if total else None,
        "scored": sum(case["dice"] is not None for case in cases),
        "missed": sum(case["reference"] > 0 and not case["predicted"] for case in cases),
        "spurious": sum(case["predicted"] > 0 and not case["reference"] for case in cases),
        "absent": sum(case["dice"] is None for case in cases),
    }
