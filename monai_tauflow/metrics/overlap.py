"""Dice and IoU of masks with any number of axes."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from monai_tauflow.data.labels import Labels


def by_class(
    predicted: np.ndarray, reference: np.ndarray, labels: Labels
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each class or region's name and its two boolean masks. Pixels that the reference ignores are in neither."""
    if predicted.shape != reference.shape:
        raise ValueError(f"The prediction has the shape {predicted.shape} and the reference {reference.shape}.")
    scored = True if labels.ignore is None else reference != labels.ignore
    for name, values in labels.foreground.items():
        yield name, _among(predicted, values) & scored, _among(reference, values)


def _among(mask: np.ndarray, values: list[int]) -> np.ndarray:
    return np.logical_or.reduce([mask == value for value in values])


def dice(predicted: np.ndarray, reference: np.ndarray) -> float | None:
    """2|P ∩ R| / (|P| + |R|) of boolean masks; None when both are empty."""
    total = int(np.count_nonzero(predicted) + np.count_nonzero(reference))
    return 2 * int(np.count_nonzero(predicted & reference)) / total if total else None


def iou(predicted: np.ndarray, reference: np.ndarray) -> float | None:
    """The intersection of boolean masks over their union; None when both are empty."""
    union = int(np.count_nonzero(predicted | reference))
    return int(np.count_nonzero(predicted & reference)) / union if union else None


def dice_by_class(predicted: np.ndarray, reference: np.ndarray, labels: Labels) -> dict[str, float | None]:
    """One case's Dice for each class or region, from label indices; None where it is absent from both."""
    return {name: dice(ours, theirs) for name, ours, theirs in by_class(predicted, reference, labels)}


def mean_of(scores: Iterable[float | None]) -> float | None:
    """The mean of the scores that apply; None when none does."""
    applicable = [score for score in scores if score is not None]
    return sum(applicable) / len(applicable) if applicable else None


def mean_dice(cases: Iterable[Mapping[str, float | None]]) -> float:
    """Averages `dice_by_class` over cases, then over classes. It is 1 if no mask holds any class: all agree."""
    scores = list(cases)
    if not scores:
        raise ValueError("There are no cases to average.")
    mean = mean_of(mean_of(case[name] for case in scores) for name in scores[0])
    return 1.0 if mean is None else mean
