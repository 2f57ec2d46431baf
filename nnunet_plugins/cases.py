"""nnU-Net's preprocessed cases, in the form that the recipe trains on."""

from collections.abc import Sequence

import numpy as np
import psutil
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

from monai_tauflow.errors import UserError
from monai_tauflow.training import planning
from monai_tauflow.training.batches import Augmentation, Case
from monai_tauflow.training.recipe import Recipe


def load_volumes(dataset: nnUNetBaseDataset) -> list[Case]:
    """Every case, in memory. To nnU-Net a picture is a volume of one slice."""
    stored = (dataset.load_case(name)[:2] for name in dataset.identifiers)
    needed = sum(array.size * array.dtype.itemsize for case in stored for array in case)
    if needed > (free := psutil.virtual_memory().available):
        raise UserError(
            f"The cases in {dataset.source_folder} take {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is "
            "free. Plan a coarser spacing with -overwrite_target_spacing, or train on fewer cases."
        )
    stored = (dataset.load_case(name)[:2] for name in dataset.identifiers)
    # nnU-Net marks background outside the non-zero area with −1, which our loss would ignore.
    return [(np.array(image[:], np.float32), np.maximum(masks[0], 0)) for image, masks in stored]


def as_cases(volumes: Sequence[Case], dims: int, ignore: int | None) -> list[Case]:
    """The volumes or, for a 2D network, their slices; without those in which no pixel is labelled."""
    if dims == 2:
        volumes = [(image[:, index], mask[index]) for image, mask in volumes for index in range(len(mask))]
    cases = [(image, mask) for image, mask in volumes if ignore is None or (mask != ignore).any()]
    if not cases:
        raise UserError("The training or validation masks hold only the ignore label. Label some, or change the fold.")
    return cases


def choose_augmentation(
    volumes: Sequence[Case], ignore: int | None, patch: Sequence[int], recipe: Recipe
) -> Augmentation:
    """The recipe's choice. A sample of slices can miss a small one-sided organ, so whole volumes may veto a flip."""
    sliced = len(patch) == 2 and any(len(mask) > 1 for _, mask in volumes)
    allowed = [axis - 1 for axis in planning.choose_flips(volumes, ignore)] if sliced else range(3)
    return planning.choose_augmentation(as_cases(volumes, len(patch), ignore), ignore, patch, recipe, allowed)
