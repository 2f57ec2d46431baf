"""The networks. Importing this module lets a bundle config name them by `"_target_": "TauFlow"`."""

from monai_tauflow.networks.blocks import for_inference
from monai_tauflow.networks.smn import SMN
from monai_tauflow.networks.tauflow import TauFlow

__all__ = ["SMN", "TauFlow", "for_inference"]
