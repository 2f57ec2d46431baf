"""The one recipe, and the MONAI workflow that runs it."""

from monai_tauflow.training.workflow import BundleTraining

__all__ = ["BundleTraining"]
