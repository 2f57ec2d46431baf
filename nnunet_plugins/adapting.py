"""Networks that adapt inside `forward`, since nnU-Net's predictor shows them one tile at a time and nothing else."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from monai_tauflow.bundle.spec import Adaptation
from monai_tauflow.inferers.adaptation import fit
from monai_tauflow.networks import SMN, TauFlow
from monai_tauflow.networks.segmenter import Maps, Segmenter


class StoredSettings(nn.Module):
    """Carries the settings in the state dict, which is all of a fold that nnU-Net's predictor passes to a network."""

    def __init__(self) -> None:
        super().__init__()
        self.value = Adaptation()

    def get_extra_state(self) -> dict[str, Any]:
        return asdict(self.value)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.value = Adaptation(**state)


class TileAdapting(Segmenter):
    """With `adapt`, eval mode fits each tile afresh by the settings that training chose, and keeps nothing."""

    def __init__(self, adapt: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.adapt, self.tuned = adapt, nn.Module()
        self.tuned.seg_layers = StoredSettings()  # the name keeps -pretrained_weights from carrying them over

    @property
    def stored(self) -> StoredSettings:
        assert isinstance(self.tuned.seg_layers, StoredSettings)
        return self.tuned.seg_layers

    @property
    def adapting(self) -> bool:
        return self.adapt and bool(self.stored.value)

    def forward(self, image: Tensor) -> Tensor | Maps:
        if self.training or not self.adapting:
            return super().forward(image)
        return torch.cat([fit(self, tile[None], self.stored.value).logits for tile in image])


class TileAdaptingTauFlow(TileAdapting, TauFlow):
    pass


class TileAdaptingSMN(TileAdapting, SMN):
    pass


NETWORKS: dict[str, type[TileAdapting]] = {"TauFlow": TileAdaptingTauFlow, "SMN": TileAdaptingSMN}
