"""The losses. Importing this module lets a bundle config name them by `"_target_": "TauFlowLoss"`."""

from monai_tauflow.losses.smn import SMNLoss
from monai_tauflow.losses.tauflow import TauFlowLoss

__all__ = ["SMNLoss", "TauFlowLoss"]
