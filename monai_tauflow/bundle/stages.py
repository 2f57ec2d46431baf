"""The predictor's stages as the transforms, inferer and network that a bundle's configs name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.inferers import Inferer
from monai.transforms import Transform
from monai.utils import ensure_tuple
from torch import nn

from monai_tauflow.bundle.folder import load_bundle, read_spec
from monai_tauflow.bundle.spec import ModelSpec
from monai_tauflow.data.images import read_image
from monai_tauflow.data.preparation import prepare, restore
from monai_tauflow.inferers import Predictor
from monai_tauflow.inferers.torch_engine import Ensemble, TorchEngine, choose_device


def bundle_spec(bundle: str | Path) -> ModelSpec:
    return read_spec(Path(str(bundle)))


def trained_network(bundle: str | Path, network: nn.Module, device: str | None = None) -> nn.Module:
    """The mean of the bundle's folds, each a copy of `network` with that fold's weights."""
    return Ensemble(load_bundle(Path(str(bundle)), network)[1]).to(choose_device(device))


class Stage(Transform):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec


class ReadImaged(Stage):
    """Replaces `image`, a file or one case's channel files, with its pixels (C, rows, columns)."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        paths = [Path(path) for path in ensure_tuple(data["image"])]
        return {**data, "image": read_image(paths, len(self.spec.channels))}


class Prepared(Stage):
    """Replaces `image` with the tensor that the network sees, and adds its `placement`."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, placement = prepare(data["image"], self.spec.preparation)
        return {**data, "image": torch.from_numpy(image), "placement": placement}


class Restored(Stage):
    """Replaces the logits in `pred` with a mask on the image's own grid."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {**data, "pred": restore(data["pred"].numpy(force=True), data["placement"], self.spec.labels)}


class TiledInferer(Inferer):
    """Takes prepared images (N, C, *spatial) to logits, with the spec's windows and flips, where the network is."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def __call__(self, inputs: torch.Tensor, network: nn.Module) -> torch.Tensor:  # type: ignore[override]
        predictor = Predictor(self.spec, TorchEngine(network, next(network.parameters()).device))
        return torch.stack([torch.from_numpy(predictor.infer(image)) for image in inputs.numpy(force=True)])
