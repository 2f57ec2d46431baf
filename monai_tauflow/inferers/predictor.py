"""An image in, its mask out: prepare, infer, restore."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from monai_tauflow.bundle.models import is_onnx, load_model
from monai_tauflow.bundle.spec import ModelSpec
from monai_tauflow.data.preparation import prepare, restore
from monai_tauflow.errors import UserError
from monai_tauflow.inferers.tiling import Tiles

if TYPE_CHECKING:
    import torch


class Engine(Protocol):
    def run(self, tiles: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields float32 logits for each batch. `tiles` is one whole case, and may be gone through more than once."""


@dataclass(frozen=True)
class Predictor:
    """A model, ready to run. It keeps nothing from one image to the next.

    Example:
        >>> predictor = Predictor.load("model")
        >>> mask = predictor.predict(image)  # (3, 522, 775) gives (522, 775)
    """

    spec: ModelSpec
    engine: Engine

    @classmethod
    def load(cls, model: str | Path, device: "str | torch.device | None" = None) -> "Predictor":
        """Opens a bundle folder, a shipped bundle's name, an nnU-Net results folder or an exported `.onnx` file."""
        if not is_onnx(model):
            return cls.from_networks(*load_model(model), device)
        if device is not None and str(device) != "cpu":
            raise UserError(f"{model} runs on the CPU only. Leave the device out, or give the bundle instead.")
        from monai_tauflow.inferers.onnx_engine import OnnxEngine

        engine = OnnxEngine(Path(model))
        return cls(engine.spec, engine)

    @classmethod
    def from_networks(
        cls, spec: ModelSpec, networks: Sequence["torch.nn.Module"], device: "str | torch.device | None" = None
    ) -> "Predictor":
        """Averages copies of `networks`, one a fold, so training may go on with the originals."""
        from monai_tauflow.inferers.torch_engine import Ensemble, TorchEngine, choose_device

        chosen = choose_device(device)
        return cls(spec, TorchEngine(Ensemble(networks).to(chosen), chosen))

    def predict(self, image: np.ndarray) -> np.ndarray:
        """Takes raw pixels (C, *spatial) to label values (*spatial)."""
        if image.ndim != len(self.spec.tiling.patch) + 1 or not image.size:
            raise UserError(
                f"The image has shape {image.shape}. Give its channels, then {len(self.spec.tiling.patch)} axes."
            )
        prepared, placement = prepare(image, self.spec.preparation)
        return restore(self.infer(prepared), placement, self.spec.labels)

    def infer(self, prepared: np.ndarray) -> np.ndarray:
        """Takes a prepared image (C, *working) to logits (heads, *working)."""
        tiles = Tiles(prepared, self.spec.tiling)
        logits = tiles.merge(self.engine.run(tiles))
        if not np.isfinite(logits).all():
            raise UserError("The network's output is not finite. Check the image's values, or train the model again.")
        return logits
