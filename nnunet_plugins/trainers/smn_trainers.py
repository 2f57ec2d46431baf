"""SMN's recipes as nnU-Net trainers."""

from monai_tauflow.training.recipe import find_recipe
from nnunet_plugins.recipe_trainer import RecipeTrainer


class SMNTrainer(RecipeTrainer):
    recipe = find_recipe("smn", "fast")


class SMNPaperTrainer(RecipeTrainer):
    recipe = find_recipe("smn", "paper")
