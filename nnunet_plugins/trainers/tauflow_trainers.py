"""TauFlow's recipes as nnU-Net trainers."""

from monai_tauflow.training.recipe import find_recipe
from nnunet_plugins.recipe_trainer import RecipeTrainer


class TauFlowTrainer(RecipeTrainer):
    recipe = find_recipe("tauflow", "fast")


class TauFlowPaperTrainer(RecipeTrainer):
    recipe = find_recipe("tauflow", "paper")
