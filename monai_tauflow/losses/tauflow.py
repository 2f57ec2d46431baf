"""TauFlow's whole loss (Eq. 18)."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from monai_tauflow.errors import UserError
from monai_tauflow.losses.regularizers import STDPLoss, complexity_loss, diversity_reward, fast_head_loss, flow_loss
from monai_tauflow.losses.segmentation import dice_focal_loss
from monai_tauflow.losses.target import Target

WEIGHTS = {
    "main": 1.0,
    "auxiliary": 0.4,
    "complexity": 0.1,
    "diversity": -0.05,
    "flow": 0.1,
    "stdp": 0.01,
    "fast_head": 0.1,
}


class TauFlowLoss(nn.Module):
    """Takes what `TauFlow` returns, in either mode, and label values of shape (batch, 1, *spatial).

    Plain logits give the main term alone, and a part that the network lacks gives no term. Pixels that are negative or
    `ignore_label` count in no term.

    Args:
        preset: `paper` is Dice and focal loss; `fast` is Dice and cross-entropy.
        regions: for each output channel, the label values of its region. Without it, channels are classes.
        weights: changes to the terms' weights, by name.
    """

    def __init__(
        self,
        preset: str = "fast",
        regions: Sequence[Sequence[int]] | None = None,
        ignore_label: int | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        if preset not in ("fast", "paper"):
            raise UserError(f"preset is {preset!r}; choose fast or paper.")
        self.weights = {**WEIGHTS, **(weights or {})}
        if unknown := self.weights.keys() - WEIGHTS.keys():
            raise UserError(f"The loss has no term {', '.join(sorted(unknown))}. It has {', '.join(WEIGHTS)}.")
        self.gamma, self.alpha = (2.0, 0.25) if preset == "paper" else (0.0, None)
        self.regions, self.ignore_label = regions, ignore_label
        self.stdp = STDPLoss()

    def forward(self, outputs: Tensor | Mapping[str, Tensor], masks: Tensor) -> Tensor:
        terms = self.terms(outputs, masks)
        return sum((self.weights[name] * term for name, term in terms.items()), terms["main"].new_zeros(()))

    def terms(self, outputs: Tensor | Mapping[str, Tensor], masks: Tensor) -> dict[str, Tensor]:
        """Each term before its weight."""
        maps = {"logits": outputs} if isinstance(outputs, Tensor) else outputs
        target = Target.from_masks(masks, maps["logits"].shape[1], self.regions, self.ignore_label)
        terms = {"main": dice_focal_loss(maps["logits"], target, self.gamma, self.alpha)}
        if "auxiliary_logits" in maps:
            coarse = target.pooled(maps["auxiliary_logits"].shape[2:], maps["extent"].tolist())
            terms["auxiliary"] = dice_focal_loss(maps["auxiliary_logits"], coarse, self.gamma, self.alpha)
        if "grid" not in maps:
            return terms
        coarse = target.pooled(maps["grid"].tolist(), maps["extent"].tolist())
        if "masks" in maps:
            terms["flow"] = flow_loss(maps["masks"].float())
        if "fast_logits" in maps:
            terms["fast_head"] = fast_head_loss(maps["fast_logits"].float(), coarse)
        if "complexity" in maps:
            terms["complexity"] = complexity_loss(maps["complexity"].float(), coarse)
            terms["diversity"] = diversity_reward(maps["gates"].float())
        if "state_activity" in maps:
            activity = (maps[name].float() for name in ("input_activity", "state_activity", "group_tau"))
            terms["stdp"] = self.stdp(*activity, coarse)
        return terms
