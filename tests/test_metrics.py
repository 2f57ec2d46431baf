import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou
from scipy import ndimage

from monai_tauflow.data.images import write_mask
from monai_tauflow.data.labels import Labels
from monai_tauflow.errors import UserError
from monai_tauflow.metrics import dice, dice_by_class, evaluate, hd95, iou, mean_dice
from monai_tauflow.metrics.evaluation import resize

BOX = np.pad(np.ones((10, 10), np.uint8), ((4, 16), (6, 24)))
SHIFTED = np.roll(BOX, 2, axis=1)
OTHER = np.roll(BOX, 20, axis=1)


@pytest.fixture
def folders(tmp_path):
    def write(predicted, reference, name="reference"):
        for folder, masks in (("predicted", predicted), (name, reference)):
            for case, mask in masks.items():
                write_mask(tmp_path / folder / f"{case}.png", mask)
        return tmp_path / "predicted", tmp_path / name

    return write


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("spacing", [(1, 1), (0.5, 2.0), (3.0, 1.0, 0.7)])
def test_scores_equal_monais(spacing):
    rng = np.random.default_rng(0)
    masks = [ndimage.gaussian_filter(rng.normal(size=(21, 34, 9)[: len(spacing)]), 2) > 0.02 for _ in range(2)]
    tensors = [torch.from_numpy(mask)[None, None] for mask in masks]
    theirs = compute_hausdorff_distance(*tensors, include_background=True, percentile=95, spacing=list(spacing))
    assert hd95(*masks, spacing) == pytest.approx(theirs.item(), rel=1e-5)
    assert dice(*masks) == pytest.approx(compute_dice(*tensors).item())
    assert iou(*masks) == pytest.approx(compute_iou(*tensors).item())


@given(array_shapes(min_dims=2, max_dims=3, max_side=7).flatmap(lambda shape: arrays(bool, (2, *shape))))
def test_properties(pair):
    a, b = pair
    if not pair.any():
        assert dice(a, b) is iou(a, b) is hd95(a, b) is None
        return
    assert dice(a, b) == dice(b, a) == pytest.approx(2 * iou(a, b) / (1 + iou(a, b)))
    assert (dice(a, b) == 1) == np.array_equal(a, b)
    assert hd95(a, b) == hd95(b, a) == pytest.approx(hd95(a.T, b.T))
    assert hd95(a | b, a | b) == 0 <= hd95(a, b) <= hd95(a | b, a & ~a)


@pytest.mark.parametrize("shape", [(16, 16), (13, 90)])
def test_resizing_is_plain_bilinear(shape):
    mask = np.random.default_rng(0).random((32, 57)) > 0.5
    theirs = torch.nn.functional.interpolate(torch.from_numpy(mask)[None, None].double(), shape, mode="bilinear")
    assert np.array_equal(resize(mask, shape), theirs[0, 0].numpy().round(6) >= 0.5)


def test_regions_and_the_ignore_label():
    labels = Labels({"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, [1, 2])
    assert dice_by_class(np.array([1, 1, 0, 2]), np.array([1, 2, 1, 3]), labels) == {"whole": 0.8, "core": 0}
    assert dice_by_class(np.array([1, 2]), np.array([1, 3]), labels) == {"whole": 1, "core": None}
    assert mean_dice([{"a": 1.0, "b": None, "c": None}, {"a": 0.5, "b": 0.25, "c": None}]) == 0.5


def test_a_miss_is_penalised_and_an_absence_is_not(folders, tauflow, tmp_path):
    predicted = {"near": SHIFTED, "missed": 0 * BOX, "empty": 0 * BOX}
    reference = {"near_mask": BOX * 255, "missed_mask": BOX * 255, "empty_mask": 0 * BOX}
    words = ("evaluate", *folders(predicted, reference), "--json", tmp_path / "scores.json", "--cases")
    status, output, _ = tauflow(*words)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert status == 0 and list(scores) == ["mean", "classes", "cases", "protocol"]
    assert scores["mean"] == pytest.approx({"dice": 0.4, "iou": 1 / 3, "hd95": (2 + 50) / 2})
    summary = scores["classes"]["foreground"]
    assert (summary["scored"], summary["missed"], summary["absent"], summary["pooled_iou"]) == (2, 1, 1, 80 / 220)
    assert scores["cases"]["empty"]["foreground"]["dice"] is None
    assert all(text in output for text in ("40.00", "n/a", "native size", "not applicable", "diagonal"))
    assert "--overwrite" in tauflow(*words)[2]


def test_size_and_small_regions(folders):
    speckled = BOX.copy()
    speckled[25, ::4] = 1
    paths = folders({"a": speckled}, {"a": BOX})
    assert evaluate(*paths)["mean"]["hd95"] > 10 and evaluate(*paths, min_region=3)["mean"]["hd95"] == 0
    assert evaluate(*paths, min_region=3)["mean"]["dice"] == 200 / 210
    small = evaluate(*paths, size=5)
    assert small["mean"]["dice"] == 1 and "5×5" in small["protocol"]["name"]


def test_a_data_set_gives_its_labels(folders, tmp_path):
    predicted, reference = folders({"a": BOX + 2 * OTHER}, {"a": BOX + 3 * OTHER}, "set/labelsTs")
    labels = {"background": 0, "cup": 1, "disc": 2, "ignore": 3}
    (reference.parent / "dataset.json").write_text(json.dumps({"labels": labels}))
    scores = evaluate(predicted, reference)
    assert {name: each["dice"] for name, each in scores["classes"].items()} == {"cup": 1, "disc": None}
    assert scores == evaluate(predicted, reference.parent)


def test_a_class_that_no_reference_holds_keeps_the_indices(folders):
    scores = evaluate(*folders({"a": 4 * BOX + OTHER}, {"a": 4 * BOX}))
    assert [each["dice"] for each in scores["classes"].values()] == [0, None, None, 1]


def test_missing_and_misfit_predictions_are_errors(folders):
    paths = folders({"a": BOX}, {"a": BOX, "b": BOX})
    with pytest.raises(UserError, match="no prediction for b"):
        evaluate(*paths)
    assert evaluate(*paths, subset=True)["protocol"]["references_not_scored"] == 1
    with pytest.raises(UserError, match=r"(?s)a.png has \(40, 30\).*b.png holds the values 0, 99"):
        evaluate(*folders({"a": BOX.T, "b": BOX * 99}, {}))
