"""nnU-Net's planner, with the choices that `tauflow train` makes."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

from monai_tauflow.data.dataset import read_description
from monai_tauflow.training import planning
from nnunet_plugins.resampling import resample_antialiased


class TauFlowPlanner(ExperimentPlanner):
    """Writes `TauFlowPlans`: pictures shrink as far as their thinnest class allows, and volumes keep stock spacing."""

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = 8,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str = "TauFlowPlans",
        overwrite_target_spacing: list[float] | tuple[float, ...] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        super().__init__(
            dataset_name_or_id,
            gpu_memory_target_in_gb,
            preprocessor_name,
            plans_name,
            overwrite_target_spacing,
            suppress_transpose,
        )
        self.lowres_creation_threshold = 0  # no cascade
        self.has_pictures = all(shape[0] == 1 for shape in self.dataset_fingerprint["shapes_after_crop"])

    @cached_property
    def scale(self) -> float:
        reader, (_, labels) = self.determine_reader_writer()(), read_description(Path(self.raw_dataset_folder))
        files = [self.dataset[case]["label"] for case in sorted(self.dataset)]

        def read(file: str) -> np.ndarray:
            return reader.read_seg(file)[0][0, 0].astype(np.int16)

        return planning.choose_scale([*map(read, planning.representative(files, map(read, files)))], labels.ignore)

    def determine_fullres_target_spacing(self) -> np.ndarray:
        spacing = super().determine_fullres_target_spacing()
        if self.has_pictures and self.overwrite_target_spacing is None:
            return spacing * [1, self.scale, self.scale]
        return spacing

    def determine_normalization_scheme_and_whether_mask_is_used_for_norm(self) -> tuple[list[str], list[bool]]:
        """`planning.choose_normalization` reads channel names as nnU-Net does, but takes every pixel of a picture."""
        schemes, masked = super().determine_normalization_scheme_and_whether_mask_is_used_for_norm()
        return schemes, [False] * len(schemes) if self.has_pictures else masked

    def determine_resampling(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """For images and masks. Logits keep nnU-Net's linear resampling, which is also our predictor's."""
        return resample_antialiased, {"is_seg": False}, resample_antialiased, {"is_seg": True}

    def get_plans_for_configuration(self, spacing: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        plan = super().get_plans_for_configuration(spacing, *args, **kwargs)
        target, (axes, _) = self.determine_fullres_target_spacing(), self.determine_transpose()
        cases = zip(self.dataset_fingerprint["shapes_after_crop"], self.dataset_fingerprint["spacings"], strict=True)
        shapes = [compute_new_shape(shape, own, target)[axes][-len(spacing) :] for shape, own in cases]
        return with_patch(plan, planning.choose_patch(shapes))


def with_patch(plan: dict[str, Any], patch: list[int]) -> dict[str, Any]:
    """Keeps the plan valid for the stock trainer: its U-Net's strides divide the patch, and its batch does not grow."""
    unet = dict(plan["architecture"]["arch_kwargs"])
    stages = unet["n_stages"] = int((patch % np.cumprod(unet["strides"], axis=0) == 0).all(axis=1).sum())
    for key in "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage":
        unet[key] = unet[key][:stages]
    unet["n_conv_per_stage_decoder"] = unet["n_conv_per_stage_decoder"][: stages - 1]
    batch_size = max(2, int(plan["batch_size"] * np.prod(plan["patch_size"]) / np.prod(patch)))
    architecture = plan["architecture"] | {"arch_kwargs": unet}
    return plan | {"patch_size": patch, "batch_size": batch_size, "architecture": architecture}
