"""TauFlow for nnU-Net and MONAI. Import the subpackage that you need; this module loads nothing heavy."""

__version__ = "0.1.0"
