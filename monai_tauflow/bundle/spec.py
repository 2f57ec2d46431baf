"""All that prediction needs to know of a model, as stored under `tauflow` in a bundle's metadata."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from monai_tauflow.data.labels import Labels

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Normalization:
    """How one channel's values are scaled, before any resampling.

    `zscore` uses the image's own mean and deviation; `masked_zscore` takes them over, and applies them to, the
    image's non-zero area with its holes filled; `minmax` maps its range to 0..1; `fixed` clips to `low`..`high`,
    where given, and then uses the stored `mean` and `std`.
    """

    scheme: Literal["zscore", "masked_zscore", "minmax", "fixed"]
    mean: float = 0.0
    std: float = 1.0
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Preparation:
    """From an image's own grid to the network's: crop, normalise, resample.

    Args:
        normalization: one entry a channel.
        spacing: the size of a working pixel along each axis. A picture's own pixels measure 1.
        size: a fixed working shape, in place of `spacing`.
        resampling: `antialiased` is linear and averages when it shrinks; `cubic` is stock nnU-Net's spline.
        crop_to_nonzero: whether borders that are zero in every channel are cut off first, as nnU-Net does.
    """

    normalization: list[Normalization]
    spacing: list[float] | None = None
    size: list[int] | None = None
    resampling: Literal["antialiased", "cubic"] = "antialiased"
    crop_to_nonzero: bool = False


@dataclass(frozen=True)
class Tiling:
    """The windows that the network sees. TauFlow pools over each one, so they are part of the model.

    Args:
        patch: a window's shape. A smaller image is padded evenly with zeros.
        overlap: the least share of a window that its neighbour covers.
        blending: how overlapping logits are weighted.
        flips: the spatial axes whose flips, in every combination, are averaged.
    """

    patch: list[int]
    overlap: float = 0.5
    blending: Literal["gaussian"] = "gaussian"
    flips: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ModelSpec:
    """A model without its weights.

    Args:
        network: a class name in `monai_tauflow.networks`.
        network_args: its constructor's arguments.
        channels: the name of each input channel.
        folds: the folds whose networks' logits are averaged; one weights file each.
        terms: the training data's credit and terms of use.
    """

    network: str
    network_args: dict[str, Any]
    channels: list[str]
    labels: Labels
    preparation: Preparation
    tiling: Tiling
    folds: list[str] = field(default_factory=lambda: ["all"])
    terms: str = ""

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelSpec":
        """The inverse of `to_json`. Raises KeyError, TypeError or ValueError for anything else."""
        fields = dict(stored)
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format is version {version}, and this release reads {FORMAT_VERSION}")
        preparation = dict(fields["preparation"])
        preparation["normalization"] = [Normalization(**entry) for entry in preparation["normalization"]]
        fields["preparation"] = Preparation(**preparation)
        fields["labels"] = Labels(**fields["labels"])
        fields["tiling"] = Tiling(**fields["tiling"])
        return cls(**fields)
