"""The one recipe, and the MONAI workflow that runs it."""
