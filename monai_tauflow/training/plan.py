"""Loading a raw data set's training cases, and making every choice from them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from monai_tauflow.bundle.spec import ModelSpec, Preparation, Tiling
from monai_tauflow.data.dataset import RawDataset, read_indices
from monai_tauflow.data.preparation import prepare, prepare_mask
from monai_tauflow.errors import UserError
from monai_tauflow.training import planning
from monai_tauflow.training.batches import Augmentation, Case
from monai_tauflow.training.recipe import Recipe


@dataclass(frozen=True)
class Plan:
    """The model to train, its training cases on the working grid, and how they are varied."""

    spec: ModelSpec
    cases: list[Case]
    augmentation: Augmentation

    @classmethod
    def make(
        cls, dataset: RawDataset, names: Sequence[str], recipe: Recipe, network_args: dict[str, Any], fold: str
    ) -> "Plan":
        labels = dataset.labels
        surveyed = planning.representative(names, (read_indices(dataset.files[name][1], labels) for name in names))
        raw = dict(zip(surveyed, load(surveyed, dataset.load), strict=True))
        if not any(labels.marked(mask).any() for _, mask in raw.values()):
            remedy = "Check the masks" + ("" if fold == "all" else ", or pass --fold all if only held-out ones do")
            raise UserError(f"No training mask in {dataset.folder} marks anything. {remedy}.")
        preparation = planning.choose_preparation(dataset.channels, [*raw.values()], labels.ignore, recipe.size)
        cases = load(names, lambda name: to_working(raw.get(name) or dataset.load(name), preparation))
        patch = preparation.size or planning.choose_patch([mask.shape for _, mask in cases])
        augmentation = planning.choose_augmentation(cases, labels.ignore, patch, recipe)
        tiling = Tiling(patch, flips=recipe.averaged_flips(augmentation))
        spec = ModelSpec(
            recipe.network, network_args, dataset.channels, labels, preparation, tiling, [fold], dataset.terms
        )
        return cls(spec, cases, augmentation)

    def choices(self) -> dict[str, str]:
        """In words."""

        def shape(lengths: Sequence[int]) -> str:
            return "x".join(map(str, lengths))

        preparation, (scale, *_) = self.spec.preparation, self.spec.preparation.spacing or [1]
        scaled = "each picture's own" if scale == 1 else f"1/{scale:g} of each picture's own"
        return {
            "working size": shape(preparation.size) if preparation.size else scaled,
            "patch": f"{shape(self.spec.tiling.patch)}, trained on crops of {shape(self.augmentation.crop)}",
            "normalisation": ", ".join(dict.fromkeys(entry.scheme for entry in preparation.normalization)),
            "flips": " and ".join(("up-down", "left-right")[axis] for axis in self.augmentation.flips) or "none",
        }


def load(names: Sequence[str], read: Callable[[str], Case]) -> list[Case]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(tqdm(pool.map(read, names), "Loading", len(names), leave=False, unit="case", disable=None))


def to_working(case: Case, preparation: Preparation) -> Case:
    image, placement = prepare(case[0], preparation)
    return image, prepare_mask(case[1], placement)
