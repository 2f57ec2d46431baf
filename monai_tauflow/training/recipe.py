"""The one recipe that both hosts run: network, loss, optimiser and schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from monai_tauflow import losses
from monai_tauflow.data.labels import Labels
from monai_tauflow.errors import UserError
from monai_tauflow.losses.composite import CompositeLoss
from monai_tauflow.networks.normalization import CaseNorm
from monai_tauflow.training.batches import Augmentation
from monai_tauflow.training.optimizer import MuonAdamW
from monai_tauflow.training.replay import Replay
from monai_tauflow.training.team import Team

WARM_UP = 0.05
MAX_GRADIENT_NORM = 12.0
MOST_SKIPPED = 20
BATCH_VOXELS = 2**19
MANY_HEADS, SPARSE_STRIDE = 5, 3  # with so many, a loss on every pixel would cost as much as the network
CARRIED_RUN = 2  # longer runs leave too few different slices in a batch


@dataclass(frozen=True)
class Recipe:
    """How a network is trained.

    Args:
        network: a class name in `monai_tauflow.networks`.
        rate: AdamW's peak learning rate.
        muon_rate: Muon's, or None to leave the kernels to AdamW too.
        restart_epochs: the length of the first cosine cycle, each next one being twice as long. With None the rate
            warms up and then falls linearly to zero over the budget.
        patience: epochs without a better validation Dice after which training stops, and the best weights are kept.
        size: the side to which every picture is resized, or None to choose a scale from the data.
        flips_only: whether flips are the only augmentation.
        run_length: the consecutive slices or frames through which the cell's state is carried in training.
    """

    network: str
    preset: str
    rate: float
    muon_rate: float | None
    weight_decay: float
    batch_size: int = 8
    restart_epochs: int | None = None
    patience: int | None = None
    size: int | None = None
    flips_only: bool = False
    run_length: int = 1

    def network_args(
        self, spatial_dims: int, in_channels: int, out_channels: int, regions: bool = False
    ) -> dict[str, Any]:
        return {
            "spatial_dims": spatial_dims,
            "in_channels": in_channels,
            "out_channels": out_channels,
            "preset": self.preset,
        } | ({"regions": True} if regions else {})

    def batch_size_for(self, crop: Sequence[int]) -> int:
        """Large 3D crops come fewer at a time, or a step would take a CPU many seconds."""
        return self.batch_size if len(crop) == 2 else max(2, min(self.batch_size, BATCH_VOXELS // math.prod(crop)))

    def averages_flips(self, dims: int) -> bool:
        """Whether prediction averages the flips seen in training: not for the paper, nor at a volume's cost."""
        return self.preset == "fast" and dims == 2

    def averaged_flips(self, augmentation: Augmentation) -> list[int]:
        return augmentation.flips if self.averages_flips(len(augmentation.crop)) else []

    def resumed_flips(self, allowed: list[int], averaged: Sequence[int], dims: int, case_dims: int) -> list[int]:
        """The `allowed` axes of a case in a resumed run, which must not come to average a flip that it hardly saw."""
        return [axis for axis in allowed if axis + dims - case_dims in averaged or not self.averages_flips(dims)]

    @property
    def adapts(self) -> bool:
        """Whether prediction adapts unasked."""
        return self.network == "SMN"

    def loss(self, labels: Labels, dims: int) -> CompositeLoss:
        """Balancing gains in 2D, and gained nothing in 3D."""
        kind, fast = getattr(losses, f"{self.network}Loss"), self.preset == "fast"
        stride = SPARSE_STRIDE if fast and labels.heads >= MANY_HEADS else 1
        return kind(self.preset, labels.regions, labels.ignore, balanced=fast and dims == 2, stride=stride)

    def optimizer(self, network: nn.Module) -> MuonAdamW:
        return MuonAdamW(network, self.rate, self.muon_rate, self.weight_decay)

    def rate_share(self, progress: float, epochs: float) -> float:
        """The share of the peak rate, given the share of the budget that is spent and the passes over the cases."""
        if self.restart_epochs is None:
            return max(0.0, min((progress + 1e-3) / WARM_UP, (1 - progress) / (1 - WARM_UP), 1.0))
        cycles = epochs / self.restart_epochs + 1
        return (1 + math.cos(math.pi * (cycles / 2 ** math.floor(math.log2(cycles)) - 1))) / 2


RECIPES = {
    ("tauflow", "fast"): Recipe("TauFlow", "fast", rate=4e-3, muon_rate=0.01, weight_decay=0.1),
    ("tauflow", "paper"): Recipe(
        "TauFlow",
        "paper",
        rate=1e-3,
        muon_rate=None,
        weight_decay=1e-4,
        restart_epochs=10,
        patience=200,
        size=224,
        flips_only=True,
    ),
    ("smn", "fast"): Recipe("SMN", "fast", rate=4e-3, muon_rate=0.01, weight_decay=0.1),
    ("smn", "paper"): Recipe("SMN", "paper", rate=1e-3, muon_rate=None, weight_decay=0.0, batch_size=32),
}


def find_recipe(network: str, preset: str) -> Recipe:
    if (key := (network.lower(), preset)) not in RECIPES:
        raise UserError(f"There is no {network} {preset} recipe. Choose from: {', '.join(map(' '.join, RECIPES))}.")
    return RECIPES[key]


def training_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it, fp16 on older GPUs. A CPU that has to emulate bf16 is faster in fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    features = torch.cpu.get_capabilities()
    native = device.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


class NotFinite(UserError):
    """The loss or the gradient is. BatchNorm's running statistics may be too, so only a checkpoint can be trusted."""


def make_contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()


class Learner:
    """Takes training steps in mixed precision. The network is on `device`, channels-last and in training mode."""

    def __init__(
        self, network: nn.Module, loss: CompositeLoss, optimizer: MuonAdamW, device: torch.device, team: Team
    ) -> None:
        self.network, self.loss, self.optimizer, self.device, self.team = network, loss, optimizer, device, team
        self.dtype = training_dtype(device)
        self.precision = str(self.dtype).removeprefix("torch.")
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.weights, self.skipped = list(network.parameters()), 0
        self.synchronized, self.batch_share, self.turn = team.synchronize(network), 1.0, 0
        self.gradients: Callable[[Tensor, Tensor], Tensor] = self.backward
        if device.type == "cuda" and team.size == 1 and not self.scaler.is_enabled():
            loss.stride = 1  # a replay could not move the pixels that it reads
            self.gradients = Replay(self.backward, device)
            optimizer.muon_step = Replay(optimizer.muon_step, device)  # type: ignore[method-assign,assignment]
        for layer in network.modules():
            if device.type == "mps" and isinstance(layer, CaseNorm):  # whose gradient can be wrong if channels-last
                layer.register_forward_pre_hook(make_contiguous)

    def step(self, images: Tensor, masks: Tensor, rate_share: float, batch_share: float = 1.0, turn: int = 0) -> float:
        """Takes this process's share of the batch, and returns the whole one's loss. Raises before a bad update."""
        self.optimizer.set_rate(rate_share)
        self.batch_share, self.turn = batch_share, turn
        loss, norm = self.gradients(images, masks).tolist()
        if not math.isfinite(value := self.team.total(loss)):
            raise NotFinite(
                f"The loss became {value}, from extreme pixel values or an unstable network option such as the euler "
                "solver. The last checkpoint, if any, is kept."
            )
        if math.isfinite(norm):
            self.skipped = 0
            self.optimizer.step()
        elif self.scaler.is_enabled() and self.skipped < MOST_SKIPPED:
            self.skipped += 1  # fp16 overflows until its scale has settled
        else:
            raise NotFinite(
                f"The gradient is not finite in {self.dtype} on {self.device}. The last checkpoint, if any, is kept."
            )
        self.scaler.update()
        return value

    def backward(self, images: Tensor, masks: Tensor) -> Tensor:
        """Leaves clipped gradients on the weights. Returns the loss and their norm."""
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self.synchronized(images)
        loss = self.loss(outputs, masks, self.turn) * self.batch_share
        self.scaler.scale(loss * self.team.size).backward()
        self.scaler.unscale_(self.optimizer)
        return torch.stack([loss.detach(), torch.nn.utils.clip_grad_norm_(self.weights, MAX_GRADIENT_NORM)])
