"""Loading a raw data set's training cases, and making every choice from them."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from tqdm import tqdm

from monai_tauflow.bundle.spec import ModelSpec, Preparation, Tiling
from monai_tauflow.data.dataset import RawCase, RawDataset, read_indices
from monai_tauflow.data.preparation import prepare, prepare_mask
from monai_tauflow.errors import UserError
from monai_tauflow.training import planning
from monai_tauflow.training.batches import Augmentation, Case, slices_of
from monai_tauflow.training.design import Design
from monai_tauflow.training.flips import allowed_flips
from monai_tauflow.training.sampling import representative, sample
from monai_tauflow.training.store import Store

Loaded = TypeVar("Loaded")

KEPT_RAW = 0.25  # of the store's room; beyond it, a case that has been measured is read again
MOST_READERS = 8


@dataclass(frozen=True)
class Plan:
    """The model to train, its training cases on the working grid, and how they are varied.

    Args:
        sequences: the cases as `Batches` takes them.
        pixels: those of a typical raw case.
    """

    spec: ModelSpec
    sequences: list[list[Case]]
    augmentation: Augmentation
    pixels: int

    @classmethod
    def make(
        cls,
        dataset: RawDataset,
        names: Sequence[str],
        design: Design,
        fold: str,
        store: Store,
        resumed: ModelSpec | None = None,
    ) -> "Plan":
        """A `resumed` run keeps its working spacing and averages no new flip, whatever today's rules would choose."""
        recipe, network_args, base = design.recipe, design.network_args, design.base
        labels, dims, raw = dataset.labels, network_args["spatial_dims"], dict[str, RawCase]()

        def values(name: str) -> np.ndarray:
            mask = read_indices(dataset.files[name][1], labels)
            return np.flatnonzero(np.bincount(mask[mask > 0]))

        def measure(name: str) -> planning.Measures:
            case = dataset.load(name)
            if (len(raw) + 1) * (case.image.nbytes + case.mask.nbytes) <= KEPT_RAW * store.room:
                raw[name] = case
            return planning.Measures.of(case, labels.ignore)

        def working(name: str) -> Case:
            case = raw.pop(name, None) or dataset.load(name)
            return store.keep_case(to_working(case, preparation, dataset.files[name][0][0]))

        surveyed = sample(names)
        measures = load(
            surveyed if len(surveyed) == len(names) else representative(names, load(names, values)), measure
        )
        if not any(case.marked.size for case in measures):
            remedy = "Check the masks" + ("" if fold == "all" else ", or pass --fold all if only held-out ones do")
            raise UserError(f"No training mask in {dataset.folder} marks anything. {remedy}.")
        preparation = planning.choose_preparation(dataset.channels, measures, labels.ignore, dims, recipe.size)
        preparation = base.preparation if base else preparation
        preparation = replace(preparation, microns_per_pixel=dataset.microns_per_pixel or preparation.microns_per_pixel)
        preparation = replace(preparation, spacing=resumed.preparation.spacing) if resumed else preparation
        cases = load(names, working)
        patch = preparation.size or planning.choose_patch([mask.shape[-dims:] for _, mask in cases])
        patch = base.tiling.patch if base else patch
        allowed = allowed_flips(labels, cases[0][1].ndim, preparation.axes.index(2) if dataset.volumetric else 1)
        if resumed:
            allowed = recipe.resumed_flips(allowed, resumed.tiling.flips, dims, cases[0][1].ndim)
        augmentation = planning.choose_augmentation(cases, labels.ignore, patch, recipe, allowed)
        flips = recipe.averaged_flips(augmentation)
        tiling = Tiling(patch, planning.choose_overlap(patch), flips=flips, carry=recipe.run_length > 1)
        network_args = network_args if base else planning.choose_network_args(patch) | network_args
        inherited = base.terms if base else ""
        terms = inherited if dataset.terms in inherited else f"{inherited} {dataset.terms}".strip()
        spec = ModelSpec(recipe.network, network_args, dataset.channels, labels, preparation, tiling, [fold], terms)
        filmed = tiling.carry and not dataset.volumetric
        sequences = videos(dataset, names, cases) if filmed else slices_of(cases, dims, labels.ignore)
        return cls(spec, sequences, augmentation, int(np.median([np.prod(case.shape) for case in measures])))

    def choices(self) -> dict[str, str]:
        """In words."""

        def shape(lengths: Sequence[float]) -> str:
            return "x".join(f"{length:.3g}" if length % 1 else str(int(length)) for length in lengths)

        preparation, dims = self.spec.preparation, len(self.spec.tiling.patch)
        spacing, directions = preparation.spacing or [1], ["up-down", "left-right"]
        scaled = "each picture's own" if spacing[0] == 1 else f"1/{spacing[0]:g} of each picture's own"
        if preparation.volumetric:
            directions = [("head-foot", "front-back", "left-right")[axis] for axis in preparation.axes[-dims:]]
            scaled = f"{shape(spacing)} mm, {'in 3D' if dims == 3 else 'slice by slice'}"
        return {
            "working size": shape(preparation.size) if preparation.size else scaled,
            "patch": f"{shape(self.spec.tiling.patch)}, trained on crops of {shape(self.augmentation.crop)}",
            "normalisation": ", ".join(dict.fromkeys(entry.scheme for entry in preparation.normalization)),
            "flips": " and ".join(directions[axis] for axis in self.augmentation.flips) or "none",
        }


def videos(dataset: RawDataset, names: Sequence[str], cases: Sequence[Case]) -> list[list[Case]]:
    """The pictures of each video or patient, in the order of the numbers in their names."""
    grouped = defaultdict(list)
    numbers = [[int(digits) for digits in re.findall(r"\d+", name)] for name in names]
    for index in sorted(range(len(names)), key=numbers.__getitem__):
        grouped[dataset.groups[names[index]]].append(cases[index])
    if len(grouped) == len(names):
        raise UserError(f"{dataset.folder} has no videos to carry a state through. Convert it with --patients.")
    return list(grouped.values())


def load(names: Sequence[str], read: Callable[[str], Loaded]) -> list[Loaded]:
    with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_READERS)) as pool:
        return list(tqdm(pool.map(read, names), "Loading", len(names), leave=False, unit="case", disable=None))


def to_working(case: RawCase, preparation: Preparation, file: Path) -> Case:
    try:
        image, placement = prepare(case.image, preparation, case.spacing)
    except UserError as error:
        raise UserError(f"{file}: {error}") from error
    return image, prepare_mask(case.mask, placement)
