"""The one model format: a MONAI bundle whose metadata holds all that prediction needs."""

from monai_tauflow.bundle.folder import has_weights, read_spec, save_bundle
from monai_tauflow.bundle.models import load_model
from monai_tauflow.bundle.weights import build_network

__all__ = ["build_network", "has_weights", "load_model", "read_spec", "save_bundle"]
