"""An nnU-Net trainer that runs one of our recipes."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from monai_tauflow.bundle.spec import SPEC_KEY, Adaptation, require_version
from monai_tauflow.bundle.weights import read_tensors
from monai_tauflow.data.dataset import read_description
from monai_tauflow.errors import UserError
from monai_tauflow.networks.blocks import to_channels_last
from monai_tauflow.training.batches import Augmentation, Batches, slices_of
from monai_tauflow.training.budget import Budget
from monai_tauflow.training.closing import EXIT_SECONDS
from monai_tauflow.training.flips import allowed_flips
from monai_tauflow.training.interruption import Interruption
from monai_tauflow.training.optimizer import MuonAdamW
from monai_tauflow.training.planning import choose_augmentation
from monai_tauflow.training.recipe import Learner, Recipe
from monai_tauflow.training.run import Run
from monai_tauflow.training.store import Store
from monai_tauflow.training.tuning import Tuning, candidates
from monai_tauflow.training.workflow import CHECKPOINT_SECONDS
from nnunet_plugins.adapting import NETWORKS
from nnunet_plugins.careful_trainer import LATEST, CarefulTrainer, brief_under_nnunet
from nnunet_plugins.cases import has_pictures, left_right_axis, load_cases
from nnunet_plugins.environment import read_adapt, read_budget, resumed_budget
from nnunet_plugins.planner import NETWORK_ARGS_KEY
from nnunet_plugins.process import tune_process
from nnunet_plugins.progress import ProgressPlot
from nnunet_plugins.pseudo_dice import PseudoDice, mean_dice
from nnunet_plugins.validation import Validation

REGIONS_KEY = "tauflow_regions"
EPOCH_SHARE = 0.1
STEPS_PER_PSEUDO_BATCH, MOST_PSEUDO_BATCHES = 20, 8

tune_process()


class RecipeTrainer(CarefulTrainer):
    """A subclass names its `recipe`. nnU-Net keeps the data, the folds, the logs and the results folder.

    An epoch lasts `CHECKPOINT_SECONDS` or a tenth of the run, whichever is shorter. It has no bearing on the weights.
    """

    recipe: ClassVar[Recipe]

    @brief_under_nnunet()
    def __init__(
        self,
        plans: dict,
        configuration: str,
        fold: int,
        dataset_json: dict,
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        name = type(self).__name__
        if PlansManager(plans).get_configuration(configuration).previous_stage_name is not None:
            raise UserError(f"{name} cannot train the cascade {configuration}. Choose 3d_fullres or 2d.")
        self.budget = read_budget() or Budget()
        super().__init__(plans, configuration, fold, dataset_json, device)
        _, self.labels = read_description(Path(self.preprocessed_dataset_folder_base))
        # Prediction rebuilds the network from the results folder's copy of the plans, without the labels.
        self.plans_manager.plans[REGIONS_KEY] = self.labels.has_regions
        self.seed = 0 if fold == "all" else int(fold)
        self.enable_deep_supervision, self.grad_scaler = False, None  # the network and the Learner see to both
        self.initial_lr, self.weight_decay = self.recipe.rate, self.recipe.weight_decay
        self.save_every = self.num_epochs = sys.maxsize  # `end_epoch` saves
        self.plot = self.logger.plot_progress_png = ProgressPlot(self.logger.plot_progress_png)
        self.stored: dict[str, Any] | None = None
        self.inference_allowed_mirroring_axes: tuple[int, ...] | None = None
        self.finished = False

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        arguments = cls.network_args(plans_manager, configuration_manager, num_input_channels, num_output_channels)
        return to_channels_last(NETWORKS[cls.recipe.network](read_adapt(cls.recipe.adapts), **arguments))

    @classmethod
    def network_args(
        cls, plans: PlansManager, configuration: ConfigurationManager, channels: int, heads: int
    ) -> dict[str, Any]:
        dims, regions = len(configuration.patch_size), plans.plans.get(REGIONS_KEY, False)
        planned = configuration.configuration.get(NETWORK_ARGS_KEY, {})
        return planned | cls.recipe.network_args(dims, channels, heads, regions)

    def initialize(self) -> None:
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            super().initialize()

    def configure_optimizers(self) -> tuple[MuonAdamW, None]:
        return self.recipe.optimizer(self.network), None

    def _build_loss(self) -> nn.Module:
        return self.recipe.loss(self.labels, len(self.configuration_manager.patch_size))

    def _set_batch_size_and_oversample(self) -> None:
        self.batch_size = self.recipe.batch_size

    def _do_i_compile(self) -> bool:
        return False

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """The network's own mode decides what it returns."""

    def plot_network_architecture(self) -> None:
        """nnU-Net's diagram needs a package that no longer works."""

    def get_dataloaders(self) -> tuple[Batches, Batches]:
        """Loads the cases, and sets up the run on them."""
        patch, ignore = self.configuration_manager.patch_size, self.labels.ignore
        training, self.validation_set = self.get_tr_and_val_datasets()
        store = Store(Path(self.output_folder), sharers=self.team.local_size)
        pictures = has_pictures(self.plans_manager) and len(patch) == 2
        cases = load_cases(training, store, pictures)
        allowed = allowed_flips(self.labels, cases[0][1].ndim, left_right_axis(self.plans_manager))
        if self.stored is not None:
            averaged = self.inference_allowed_mirroring_axes or ()
            allowed = self.recipe.resumed_flips(allowed, averaged, len(patch), cases[0][1].ndim)
        augmentation = choose_augmentation(cases, ignore, patch, self.recipe, allowed)
        self.batch_size = self.recipe.batch_size_for(augmentation.crop)
        # nnU-Net's predictor fails on an empty tuple.
        self.inference_allowed_mirroring_axes = tuple(self.recipe.averaged_flips(augmentation)) or None
        learner = Learner(self.network, self.loss, self.optimizer, self.device, self.team)
        sequences = slices_of(cases, len(patch), ignore)
        self.run = Run(self.recipe, learner, sequences, augmentation, self.budget, self.seed)

        if self.fold != "all":
            sequences = slices_of(load_cases(self.validation_set, store, pictures), len(patch), ignore)
        crops = Batches(sequences, Augmentation(augmentation.crop), self.batch_size, self.seed, self.device)
        self.pseudo_dice = PseudoDice(self.network, self.loss, crops, self.labels)
        self.tuning = Tuning(
            self.run.batches.cases, crops.cases, self.labels, patch, self.budget, held_out=self.fold != "all"
        )
        self.print_to_log_file(f"Training {self.recipe.network} for {self.budget} in {learner.dtype}: {augmentation}")
        return self.run.batches, crops

    def run_training(self) -> None:
        if self.finished:
            self.print_to_log_file("The training is already finished.")
            return
        with self.holding_folder():
            if self.stored is not None:
                self.budget = resumed_budget(*self.stored["length"])
            self.on_train_start()
            stored, self.stored = self.stored, None
            if stored is not None:
                self.run.load_state_dict(stored["run"])
                self.print_to_log_file(f"Resuming at step {self.budget.step}, {self.budget.progress:.0%} of the way.")
            self.team.lead(self.begin)
            with Interruption() as interruption:
                try:
                    steps = self.run.steps(self.early_stopping_dice, interruption)
                    while self.run_epoch(steps):
                        pass
                    self.team.lead(lambda: self.finish(interruption))
                except (KeyboardInterrupt, SystemExit):
                    self.say_stopped()
                    raise

    def begin(self) -> None:
        self.budget.begin(reserve=self.closing_seconds() if self.budget.steps is None else 0)
        self.run.journal.open(Path(self.output_folder), self.budget.step)
        if not Path(self.output_folder, LATEST).is_file():
            self.save_latest()  # or --c would take an earlier run's checkpoints, and lose -pretrained_weights

    def run_epoch(self, steps: Iterator[float]) -> bool:
        """Returns whether there was a step left to take."""
        self.network.train()
        began, end, share = time.time(), time.monotonic() + CHECKPOINT_SECONDS, self.budget.progress + EPOCH_SHARE
        losses = []
        for loss in steps:
            losses.append({"loss": loss})
            if self.team.lead(lambda: time.monotonic() > end or self.budget.progress >= share):
                break
        if losses:
            self.team.lead(lambda: self.end_epoch(began, losses))
        return bool(losses)

    def end_epoch(self, began: float, losses: list[dict[str, float]]) -> None:
        self.logger.log("epoch_start_timestamps", began, self.current_epoch)
        self.print_to_log_file(f"Epoch {self.current_epoch}: step {self.budget.step}, {self.budget.progress:.0%}")
        self.logger.log("lrs", self.optimizer.param_groups[0]["lr"], self.current_epoch)
        self.on_train_epoch_end(losses)
        batches = min(1 + len(losses) // STEPS_PER_PSEUDO_BATCH, MOST_PSEUDO_BATCHES)
        self.on_validation_epoch_end(counts := self.pseudo_dice.count(batches))
        if self.recipe.patience is None:  # Early stopping logs its own.
            self.run.journal.add_score(self.budget.step, mean_dice(counts))
        self.on_epoch_end()
        self.save_latest()

    def early_stopping_dice(self) -> float:
        """On about as many crops as there are validation cases."""
        batches = min(1 + len(self.dataloader_val.cases) // self.batch_size, MOST_PSEUDO_BATCHES)
        return mean_dice(self.pseudo_dice.count(batches))

    def finish(self, interruption: Interruption) -> None:
        with interruption.at_once():
            self.run.finish()
            self.network.stored.value = self.tuning.choose(self.network, self.print_to_log_file)
            self.plot.draw(self.output_folder)
        self.finished = True
        self.on_train_end()

    def closing_seconds(self) -> float:
        """The time from the end of the schedule to that of the command, measured by a rehearsal."""
        self.network.stored.value = candidates(self.network, unusual_only=False)[-1]  # the slowest there can be
        # nnU-Net tells a trainer of --npz only after the training.
        validation = Validation(self, self.validation_set, "--npz" in sys.argv).estimate_seconds()
        self.network.stored.value = Adaptation()
        batch = min(seconds_of(lambda: self.pseudo_dice.count(1)) for _ in range(2))
        plot = seconds_of(lambda: self.plot.draw(self.output_folder))
        # The last step, which costs about three predicted batches, may begin just before the deadline.
        seconds = (
            self.tuning.estimate_seconds(self.network)
            + validation
            + (3 + MOST_PSEUDO_BATCHES) * batch
            + plot
            + EXIT_SECONDS
        )
        self.print_to_log_file(f"Keeping {seconds:.0f} s for the final validation.")
        return seconds

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        with self.holding_folder():
            self.team.lead(lambda: self.validate(save_probabilities))

    def validate(self, save_probabilities: bool) -> None:
        _, cases = self.get_tr_and_val_datasets()
        summary = Validation(self, cases, save_probabilities).run(Path(self.output_folder, "validation"))
        dice = summary["foreground_mean"]["Dice"]
        self.logger.log_summary("final_val/foreground_dice", dice)
        self.print_to_log_file("Mean Validation Dice: ", dice)

    def own_state(self) -> dict[str, Any]:
        return {
            "network": self.recipe.network,
            "network_args": self.network_args(
                self.plans_manager, self.configuration_manager, self.num_input_channels, self.labels.heads
            ),
            "adapt": self.recipe.adapts,
            "length": [self.budget.minutes, self.budget.steps],
            "run": self.run.state_dict(),
            "finished": self.finished,
        }

    @brief_under_nnunet()
    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        path = Path(filename_or_checkpoint)
        latest = path.with_name(LATEST)
        if self.logger.resume and path.name == "checkpoint_final.pth" and latest.is_file():
            path = latest  # a finished run deletes this one, so the final checkpoint is an earlier run's
        self.stored = read_tensors(path)[SPEC_KEY]
        try:
            require_version(self.stored.get("format_version", 1))
        except UserError as error:
            raise UserError(f"{path} cannot be used: {error}. Update monai-tauflow.") from error
        self.finished = self.stored["finished"]
        super().load_checkpoint(str(path))


def seconds_of(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began
