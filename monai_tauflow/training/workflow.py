"""From a raw data set to a trained bundle: what `configs/train.json` and `tauflow train` both run."""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from monai_tauflow.bundle.folder import has_weights, is_bundle, read_spec, save_bundle
from monai_tauflow.bundle.spec import ModelSpec, Preparation, Tiling
from monai_tauflow.bundle.weights import build_network
from monai_tauflow.data.dataset import RawDataset
from monai_tauflow.data.preparation import prepare, prepare_mask
from monai_tauflow.errors import UserError
from monai_tauflow.inferers import Predictor
from monai_tauflow.inferers.torch_engine import choose_device
from monai_tauflow.metrics import dice_by_class, mean_dice
from monai_tauflow.networks.blocks import to_channels_last
from monai_tauflow.training import planning
from monai_tauflow.training.batches import Augmentation, Case
from monai_tauflow.training.budget import Budget
from monai_tauflow.training.checkpoint import Checkpoint
from monai_tauflow.training.recipe import Learner, find_recipe
from monai_tauflow.training.run import Run
from monai_tauflow.training.tuning import ADAPTING_COST, Tuning

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 20.0
EXIT_SECONDS = 2.0  # for saving, and for Python to shut down
SIZE_RANGE = (32, 2048)


class BundleTraining:
    """Plans, trains, validates and saves a model. Run again after an interruption, it resumes.

    Args:
        dataset: a raw data set's folder, or its ID or name under `nnUNet_raw`.
        output: the bundle's folder: a new or empty one, or an untrained bundle.
        minutes: wall-clock time for the whole run. With neither this nor `steps`, ten.
        size: the side to which every picture is resized, in place of a scale chosen from the data.
        fold: which of five folds validates, or "all" to train on every case. By default a tenth is held out.
        network_args: further arguments of the network, such as its switches.
    """

    def __init__(
        self,
        dataset: str | Path | None,
        output: str | Path,
        network: str = "tauflow",
        preset: str | None = None,
        minutes: float | None = None,
        steps: int | None = None,
        size: int | None = None,
        fold: int | str | None = None,
        seed: int = 0,
        device: str | None = None,
        overwrite: bool = False,
        network_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.budget = Budget(minutes, steps)
        if dataset is None:
            raise UserError("No data set is given. Pass --dataset_dir, with a folder that `tauflow convert` wrote.")
        if size is not None and not SIZE_RANGE[0] <= size <= SIZE_RANGE[1]:
            raise UserError(f"The size is {size}. Give one from {SIZE_RANGE[0]} to {SIZE_RANGE[1]}.")
        if not 0 <= seed < 2**63:
            raise UserError(f"The seed is {seed}. Give one from 0 to 2^63 - 1.")
        recipe = find_recipe(network, preset or "fast")
        self.recipe = replace(recipe, size=size or recipe.size)
        self.output, self.overwrite, self.seed, self.device = Path(output), overwrite, seed, choose_device(device)
        self.dataset = RawDataset.open(dataset)
        self.training_cases, self.validation_cases = self.dataset.split(fold)
        self.fold = "holdout" if fold is None else str(fold)
        labels = self.dataset.labels
        self.network_args = self.recipe.network_args(2, len(self.dataset.channels), labels.heads, labels.has_regions)
        self.network_args |= network_args or {}
        cases = repr((self.training_cases, self.validation_cases, labels)).encode()
        self.settings = {
            "network": self.recipe.network,
            "network_args": self.network_args,
            "size": self.recipe.size,
            "fold": self.fold,
            "seed": seed,
            "length": str(self.budget),
            "cases": hashlib.sha256(cases).hexdigest(),
        }

    def run(self) -> dict[str, Any]:
        """Returns the record of the run, which the bundle's metadata also holds, under `training`."""
        checkpoint = Checkpoint(self.output, self.settings)
        state = None if self.overwrite else checkpoint.read()
        self.check_output(resuming=state is not None)
        spec, cases, augmentation = self.plan(None if state is None else checkpoint.spec(state))
        validation = self.load(self.validation_cases, self.dataset.load)
        prepared = [to_working(case, spec.preparation) for case in planning.sample(validation)]
        tuning = Tuning(prepared, spec.labels, spec.tiling.patch, self.budget)

        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            network = to_channels_last(build_network(spec).to(self.device))
        learner = Learner(network, self.recipe.loss(spec.labels), self.recipe.optimizer(network), self.device)
        run = Run(self.recipe, learner, cases, augmentation, self.budget, self.seed)
        if state is not None:
            checkpoint.restore(state, run)
            log.info("Resuming at step %d, %.0f%% of the way.", self.budget.step, 100 * self.budget.progress)
        self.describe(spec, augmentation, learner)

        def score(subset: Sequence[Case] = validation) -> float:
            predictor = Predictor.from_networks(spec, [network], self.device)
            return mean_dice([dice_by_class(predictor.predict(image), mask, spec.labels) for image, mask in subset])

        reserve = 0.0
        if self.budget.steps is None:
            passes = (ADAPTING_COST if self.recipe.adapts else 1) + (self.recipe.patience is not None)
            reserve = passes * estimate_seconds(score, validation) + tuning.estimate_seconds(network) + EXIT_SECONDS
        self.budget.begin(reserve)
        train(run, score, lambda: checkpoint.save(spec, run))
        spec = replace(spec, adaptation=tuning.choose(network, log.info), adapt=self.recipe.adapts)
        dice = score()
        record = {
            **self.settings,
            "steps": self.budget.step,
            "precision": str(learner.dtype).removeprefix("torch."),
            "augmentation": asdict(augmentation),
            "training_cases": len(self.training_cases),
            "validation_cases": len(validation),
            "validation_dice": dice,
        }
        save_bundle(self.output, spec, [network.state_dict()], record)
        checkpoint.path.unlink(missing_ok=True)
        kind = "training cases (none was held out)" if self.fold == "all" else "held-out cases"
        log.info("Saved %s after %d steps.", self.output, self.budget.step)
        log.info("Validation Dice: %.4f on %d %s, at native size.", dice, len(validation), kind)
        return record

    def check_output(self, resuming: bool) -> None:
        if self.output.is_file():
            raise UserError(f"{self.output} is a file. Give a folder for the model.")
        if is_bundle(self.output):
            read_spec(self.output)  # someone else's bundle is not ours to replace
            if has_weights(self.output) and not (self.overwrite or resuming):
                raise UserError(
                    f"{self.output} already holds a trained model. Choose another place, or pass --overwrite."
                )
        elif not resuming:
            files = (path for path in self.output.rglob("*") if path.is_file())
            if any(path.name not in ("unfinished.pt", ".DS_Store") for path in files):
                raise UserError(f"{self.output} holds files that are not a model. Choose a new or empty folder.")
        (self.output / "models").mkdir(parents=True, exist_ok=True)

    def plan(self, earlier: ModelSpec | None) -> tuple[ModelSpec, list[Case], Augmentation]:
        """Makes every choice from the training cases alone, and prepares them."""
        labels = self.dataset.labels
        names = planning.sample(self.training_cases)
        raw = dict(zip(names, self.load(names, self.dataset.load), strict=True))
        if not any(((mask > 0) & (mask != labels.ignore)).any() for _, mask in raw.values()):
            raise UserError(
                f"None of {len(raw)} training masks from across {self.dataset.folder} marks anything. Check them."
            )
        preparation = planning.choose_preparation(
            self.dataset.channels, [*raw.values()], labels.ignore, self.recipe.size
        )
        if earlier is not None:
            preparation = earlier.preparation
        cases = self.load(
            self.training_cases, lambda name: to_working(raw.get(name) or self.dataset.load(name), preparation)
        )
        patch = preparation.size or planning.choose_patch([mask.shape for _, mask in cases])
        augmentation = planning.choose_augmentation(cases, labels.ignore, patch, self.recipe)
        tiling = Tiling(patch, flips=self.recipe.averaged_flips(augmentation))
        spec = ModelSpec(
            self.recipe.network,
            self.network_args,
            self.dataset.channels,
            labels,
            preparation,
            tiling,
            [self.fold],
            self.dataset.terms,
        )
        return earlier or spec, cases, augmentation

    @staticmethod
    def load(names: Sequence[str], read: Callable[[str], Case]) -> list[Case]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(tqdm(pool.map(read, names), "Loading", len(names), leave=False, unit="case", disable=None))

    def describe(self, spec: ModelSpec, augmentation: Augmentation, learner: Learner) -> None:
        def shape(lengths: Sequence[int]) -> str:
            return "x".join(map(str, lengths))

        size, spacing = spec.preparation.size, spec.preparation.spacing or [1]
        choices = {
            "cases": f"{len(self.training_cases)} to train on, {len(self.validation_cases)} to validate",
            "working size": shape(size) if size else f"1/{spacing[0]:g} of each picture's own",
            "patch": f"{shape(spec.tiling.patch)}, trained on crops of {shape(augmentation.crop)}",
            "normalisation": ", ".join(dict.fromkeys(entry.scheme for entry in spec.preparation.normalization)),
            "flips": " and ".join(("up-down", "left-right")[axis] for axis in augmentation.flips) or "none",
            "device": f"{self.device}, {str(learner.dtype).removeprefix('torch.')}",
        }
        log.info("Training %s (%s) for %s.", self.recipe.network, self.recipe.preset, self.budget)
        for name, choice in choices.items():
            log.info("  %-14s %s", name, choice)


def to_working(case: Case, preparation: Preparation) -> Case:
    image, placement = prepare(case[0], preparation)
    return image, prepare_mask(case[1], placement)


def estimate_seconds(score: Callable[[Sequence[Case]], float], cases: Sequence[Case]) -> float:
    """How long scoring every case will take, with a margin, judged by a few."""
    score(cases[:1])  # the first call sets up kernels
    few, began = planning.sample(cases, 3), time.monotonic()
    score(few)
    return 1.3 * (time.monotonic() - began) * sum(mask.size for _, mask in cases) / sum(mask.size for _, mask in few)


def train(run: Run, score: Callable[[], float], save: Callable[[], None]) -> None:
    saved = time.monotonic()
    layout = "Training: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, initial=run.budget.progress, bar_format=layout, disable=None, mininterval=0.5) as bar:
        while not run.done:
            loss = run.step()
            if run.wants_score or (run.done and run.best_weights is not None):
                run.score(score(), run.learner.network)
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                save()
                saved = time.monotonic()
            bar.set_postfix_str(f"step {run.budget.step}, loss {loss:.3f}", refresh=False)
            bar.update(run.budget.progress - bar.n)
    save()
    run.finish(run.learner.network)
