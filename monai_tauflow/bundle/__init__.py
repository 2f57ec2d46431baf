"""The one model format: a MONAI bundle whose metadata holds all that prediction needs."""
