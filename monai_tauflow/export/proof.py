"""Whether an exported model is the model that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from monai_tauflow.bundle.spec import ModelSpec
from monai_tauflow.data.dataset import RawDataset
from monai_tauflow.data.images import read_image
from monai_tauflow.data.preparation import prepare, resample, restore
from monai_tauflow.data.synthetic import generate
from monai_tauflow.inferers import Predictor
from monai_tauflow.inferers.folders import require_pictures

SAME_PIXELS = 0.999
LOGIT_ERROR = 1e-3
MOST_IMAGES = 6


@dataclass(frozen=True)
class Agreement:
    """The worst over the images compared.

    Args:
        pixels: the share of a mask's pixels that are the same.
        logit_error: the logits' mean difference, as a share of their mean size. Two blank masks agree; this may not.
    """

    pixels: float
    logit_error: float

    @property
    def is_enough(self) -> bool:
        return self.pixels >= SAME_PIXELS and self.logit_error <= LOGIT_ERROR

    def __str__(self) -> str:
        return f"at worst {self.pixels:.3%} of pixels agree, and logits differ by {self.logit_error:.1e} of their size"


def proof_images(spec: ModelSpec, data: str | Path | None) -> list[np.ndarray]:
    """A few images from across a data set or, without one, generated ones smaller and larger than the patch."""
    require_pictures(spec)
    channels = len(spec.channels)
    if data is not None:
        dataset = RawDataset.open(data)
        cases = dataset.cases[:: -(-len(dataset.cases) // MOST_IMAGES)]
        return [read_image(dataset.files[case][0], channels) for case in cases]
    rng, window = np.random.default_rng(0), np.multiply(spec.tiling.patch, spec.preparation.spacing or 1)
    shapes = [np.ceil(window * scale).tolist() for scale in ((0.9, 0.7), (1.2, 1.4))]
    return [resample(generate(rng)[0][np.arange(channels) % 3], shape, "linear") for shape in shapes]


def compare(exported: Predictor, original: Predictor, images: Sequence[np.ndarray]) -> Agreement:
    """Runs both on every image, with their own patch and with another, which shows up a size fixed by tracing."""
    pixels, errors = [], []
    for image in tqdm(images, unit="image", leave=False, disable=None):
        for pair in ((exported, original), (_with_other_patch(exported), _with_other_patch(original))):
            (logits, mask), (true_logits, true_mask) = (_run(predictor, image) for predictor in pair)
            pixels.append((mask == true_mask).mean())
            errors.append(np.abs(logits - true_logits).mean() / max(np.abs(true_logits).mean(), 1e-6))
    return Agreement(float(min(pixels)), float(max(errors)))


def _with_other_patch(predictor: Predictor) -> Predictor:
    tiling = predictor.spec.tiling
    patch = [(side + 18 * (axis + 1)) | 1 for axis, side in enumerate(tiling.patch)]
    return replace(predictor, spec=replace(predictor.spec, tiling=replace(tiling, patch=patch, flips=[])))


def _run(predictor: Predictor, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    prepared, placement = prepare(image, predictor.spec.preparation)
    logits = predictor.infer(prepared)
    return logits, restore(logits, placement, predictor.spec.labels)
