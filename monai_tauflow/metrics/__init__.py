"""Scores of masks against their references. Nothing here imports torch or MONAI."""

from monai_tauflow.metrics.overlap import dice, dice_by_class, iou, mean_dice

__all__ = ["dice", "dice_by_class", "iou", "mean_dice"]
