"""Reading, converting and preparing images. Nothing here imports torch or MONAI."""
