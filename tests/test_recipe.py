"""The recipe's parts: batches, optimiser, schedule, budget and planning."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from monai_tauflow.data.dataset import RawCase
from monai_tauflow.data.labels import Labels
from monai_tauflow.data.synthetic import generate
from monai_tauflow.errors import UserError
from monai_tauflow.training import planning
from monai_tauflow.training.batches import Augmentation, Batches
from monai_tauflow.training.budget import Budget
from monai_tauflow.training.flips import allowed_flips, choose_flips
from monai_tauflow.training.optimizer import MuonAdamW
from monai_tauflow.training.recipe import find_recipe
from monai_tauflow.training.sampling import SAMPLE, representative
from monai_tauflow.training.shifts import SHIFTS, shifted

CPU = torch.device("cpu")
FAST, PAPER = find_recipe("tauflow", "fast"), find_recipe("tauflow", "paper")


def disc(shape, centre, radius):
    rows, columns = np.indices(shape)
    return (np.hypot(rows - centre[0], columns - centre[1]) < radius).astype(np.uint8)


@given(st.lists(st.integers(2, 20), min_size=2, max_size=3))
def test_a_crop_without_augmentation_is_the_case_itself(shape):
    rng = np.random.default_rng(0)
    image, mask = rng.normal(size=(2, *shape)).astype(np.float32), rng.integers(4, size=shape, dtype=np.uint8)
    images, masks = Batches([[(image, mask)]], Augmentation(shape), 2, 0, CPU).draw(0)
    assert_close(images[1], torch.from_numpy(image), atol=1e-4, rtol=0)
    assert (masks[1, 0].numpy() == mask).all()


@given(st.lists(st.integers(10, 90), min_size=4, max_size=4), st.integers(0, 1000))
def test_masks_follow_their_images_and_are_ignored_beyond_the_edge(lengths, step):
    masks = [1 + disc(shape, (5, 8), 20) for shape in (lengths[:2], lengths[2:])]
    cases = [(mask[None].astype(np.float32), mask) for mask in masks]
    images, masks = Batches([cases], Augmentation([32, 48], [0, 1], 180, 1.3, 0.03), 4, 0, CPU).draw(step)
    assert set(masks.unique().tolist()) <= {-1, 1, 2}
    assert (masks[images > 1.8] == 2).all()
    assert (masks[images < 0.2] == -1).all()
    assert (images[masks == 1] < 1.8).all()


def test_only_the_allowed_axes_are_flipped():
    ramps = np.indices((8, 8)).astype(np.float32)
    images, _ = Batches([[(ramps, np.ones((8, 8), np.uint8))]], Augmentation([8, 8], flips=[1]), 16, 0, CPU).draw(0)
    assert (images[:, 0, -1, 0] > images[:, 0, 0, 0]).all()
    assert set((images[:, 1, 0, -1] > images[:, 1, 0, 0]).tolist()) == {True, False}


def test_a_rare_small_class_is_sought_out():
    blank = (np.zeros((1, 300, 300), np.float32), np.zeros((300, 300), np.uint8))
    cases = [blank] * 20 + [(blank[0], disc((300, 300), (40, 250), 3))]
    _, masks = Batches([cases], Augmentation([32, 32]), 90, 0, CPU).draw(0)
    assert (masks == 1).flatten(1).any(1).sum() > 20


def test_muon_takes_pytorchs_own_step():
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(8, 16, 3, bias=False).to(memory_format=torch.channels_last)
    flat = torch.nn.Parameter(layer.weight.detach().flatten(1).clone())
    start = flat.detach().clone()
    ours, theirs = MuonAdamW(layer, 1.0, 0.02, 0.1), torch.optim.Muon([flat], lr=0.02, weight_decay=0.1, momentum=0.9)
    ours.set_rate(1.0)
    for gradient in torch.randn(3, 16, 8, 3, 3):
        layer.weight.grad, flat.grad = gradient.clone(), gradient.flatten(1).clone()
        ours.step()
        theirs.step()
    assert (layer.weight.flatten(1) - flat).norm() < 0.03 * (flat - start).norm()  # PyTorch's is in bf16


def test_the_paper_schedule_is_pytorchs_warm_restarts():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=10, T_mult=2)
    for epochs in 0, 3.5, 9.9, 10, 29, 30, 100:
        schedule.step(epochs)
        assert PAPER.rate_share(0.5, epochs) == pytest.approx(schedule.get_last_lr()[0])


def test_the_fast_schedule_warms_up_and_ends_at_zero():
    shares = [FAST.rate_share(progress, 0) for progress in (0, 0.05, 0.525, 1)]
    assert shares == pytest.approx([0.02, 1, 0.5, 0])


def test_a_time_budget_keeps_its_reserve_and_resumes_with_what_is_left(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    budget = Budget(minutes=2)
    budget.step, budget.progress = 7, 0.5
    clock[0] += 10  # loading
    budget.begin(reserve=10)
    seen = []
    while not budget.spent:
        clock[0] += 10
        budget.advance()
        seen.append(budget.progress)
    assert seen == pytest.approx([0.625, 0.75, 0.875, 1])


@pytest.mark.parametrize(
    "length", [{"minutes": 0}, {"minutes": float("nan")}, {"steps": -1}, {"minutes": 1, "steps": 1}]
)
def test_a_senseless_budget_is_refused(length):
    with pytest.raises(UserError):
        Budget(**length)


def scale(mask, ignore=None):
    return planning.choose_spacing([planning.Outline.of(mask)], ignore, [1, 1])[0]


def test_small_and_thin_structures_keep_their_resolution():
    shape = (800, 800)
    large = disc(shape, (400, 400), 150)
    nuclei = np.tile(disc((40, 40), (20, 20), 12), (20, 20))
    vessel = np.zeros(shape, np.uint8)
    vessel[:, 100:105] = 1
    assert scale(large) > 3
    assert scale(nuclei) == scale(vessel) == 1
    assert scale(large + 2 * vessel) == 1
    assert scale(large + 2 * vessel, ignore=2) > 3


def test_slices_are_not_merged_if_that_would_lose_labels():
    column = np.repeat(disc((300, 300), (150, 150), 80)[None], 40, 0)
    sparse, plate = np.full_like(column, 2), np.zeros_like(column)
    sparse[5::10], plate[20:22] = column[5::10], column[20:22]

    def spacing(mask, usual):
        return planning.choose_spacing([planning.Outline.of(mask, usual)], 2, usual)

    assert spacing(column, (1, 1, 1)) == [2.25] * 3
    assert spacing(sparse, (1, 1, 1)) == spacing(plate, (1, 1, 1)) == [1] * 3
    assert spacing(sparse, (5, 1, 1)) == [5, 2.25, 2.25]


@pytest.mark.parametrize(("patch", "crop"), [([128] * 3, [48, 96, 96]), ([48, 64, 48],) * 2, ([224] * 2,) * 2])
def test_the_paper_preset_trains_on_whole_patches_but_for_large_volumes(patch, crop):
    mask = np.ones([8] * len(patch), np.uint8)
    cases = [(np.float32(mask[None]), mask)]
    assert planning.choose_augmentation(cases, None, patch, find_recipe("tauflow", "paper")).crop == crop


def test_flips_suit_the_data():
    rng = np.random.default_rng(0)
    tissue = [generate(rng, (96, 96)) for _ in range(20)]
    assert choose_flips(tissue, None) == [0, 1]
    fading = np.linspace(1, 0.3, 96)[:, None]
    assert choose_flips([(image * fading, mask) for image, mask in tissue], None) == [1]
    kidneys = disc((96, 96), (47.5, 20), 10) + 2 * disc((96, 96), (47.5, 75), 10)
    assert choose_flips([(image, kidneys) for image, _ in tissue], None) == [0]


@pytest.mark.parametrize(("share", "upright", "turned"), [(0.72, [0, 1], [1]), (0.95, [0], [1])])
def test_a_slight_lean_to_one_side_leaves_a_picture_its_mirror_image(share, upright, turned):
    masks = [disc((64, 64), (31.5, 16 if index < 100 * share else 47), 8) for index in range(100)]
    for cases, flips in (masks, upright), ([mask.T for mask in masks], turned):
        assert choose_flips([(np.zeros((1, 64, 64), np.float32), mask) for mask in cases], None) == flips


@pytest.mark.parametrize("seed", range(3))
def test_a_small_class_that_keeps_to_one_side_is_not_mirrored(seed):
    rng = np.random.default_rng(seed)
    masks = [disc((64, 64), (rng.uniform(13, 51), rng.uniform(6, 26)), 4) for _ in range(100)]
    assert choose_flips([(np.zeros((1, 64, 64), np.float32), mask) for mask in masks], None) == [0]


def test_a_resumed_run_on_slices_keeps_the_flips_of_their_plane():
    assert find_recipe("tauflow", "fast").resumed_flips([0, 1, 2], [0], dims=2, case_dims=3) == [1]
    assert find_recipe("tauflow", "fast").resumed_flips([0, 1], [], dims=3, case_dims=3) == [0, 1]


def test_ct_is_windowed_by_its_foreground():
    mask = disc((64, 64), (32, 32), 20)
    image = np.where(mask, np.random.default_rng(0).normal(40, 10, mask.shape), -1000)[None]
    measures = planning.Measures.of(RawCase(np.concatenate([image, image]), mask, (1, 1)), None)
    window, other = planning.choose_normalization(["CT", "PET"], [measures])
    assert (window.scheme, other.scheme) == ("fixed", "zscore")
    assert (window.mean, window.std, window.low) == pytest.approx((40, 10, 14), abs=3)


@given(st.integers(1, 6), st.integers(0, 1000))
def test_left_and_right_classes_forbid_that_flip_however_few_the_cases(count, seed):
    rng, cases = np.random.default_rng(seed), []
    for _ in range(count):
        left, right = (disc((64, 64), (rng.uniform(8, 56), rng.uniform(*span)), 5) for span in ((6, 25), (38, 58)))
        cases.append((rng.normal(size=(1, 64, 64)), left + 2 * right))
    assert 1 not in choose_flips(cases, None)


@pytest.mark.parametrize(
    ("names", "paired"),
    [
        (["left kidney", "liver", "Kidney (right)"], True),
        (["LeftLung", "RightLung"], True),
        (["Parotid_L", "Parotid_R"], True),
        (["rib_left_1", "rib_right_1"], True),
        (["left atrium", "bright lesion"], False),
        (["L1", "L2", "liver"], False),
    ],
)
def test_labels_named_left_and_right_are_paired(names, paired):
    labels = Labels({"background": 0, **{name: value for value, name in enumerate(names, 1)}})
    assert allowed_flips(labels, 3, left_right=2) == ([0, 1] if paired else [0, 1, 2])
    assert allowed_flips(labels, 3, left_right=None) == ([] if paired else [0, 1, 2])


def test_plain_crops_are_not_interpolated():
    image = np.random.default_rng(0).integers(1, 99, (1, 9, 12, 11)).astype(np.float32)
    varied = Augmentation([8, 8, 8], [2], 25, 1.4, 0.04, tilt=25, plain=0.3)
    images, _ = Batches([[(image, np.ones(image.shape[1:], np.uint8))]], varied, 200, 0, CPU).draw(0)
    assert 0.2 < ((images - images.round()).abs().flatten(1).amax(1) < 1e-3).float().mean() < 0.4


def test_a_run_follows_one_volume_in_order():
    volumes = [
        [(np.full((1, 8, 8), 10 * v + z, np.float32), np.zeros((8, 8), np.uint8)) for z in range(6)] for v in range(3)
    ]
    images, _ = Batches(volumes, Augmentation([8, 8]), 60, 0, CPU, length=3).draw(0)
    first, *later = images.mean((1, 2, 3)).round().reshape(3, 20)
    for offset, values in enumerate(later, 1):
        assert_close(values, torch.minimum(first + offset, first // 10 * 10 + 5))


def test_a_sample_holds_even_the_rarest_class():
    masks = [np.array([1, 2 * (index == 701)]) for index in range(1000)]
    chosen = representative(range(1000), masks)
    assert 701 in chosen and len(chosen) == SAMPLE + 1


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("shape", [(30, 41), (5, 20, 30)])
def test_a_shift_changes_the_picture_but_not_its_normalisation(shift, shape):
    rng = np.random.default_rng(0)
    image = rng.normal(1, 2, (2, *shape)).astype(np.float32)
    changed = shifted(image, shift, rng)
    assert np.abs(changed - image).mean() > 0.02
    assert (changed[1].mean(), changed[1].std()) == pytest.approx((image[1].mean(), image[1].std()), abs=1e-3)


def test_both_hosts_shrink_thick_slices_alike():
    mask = np.zeros((6, 512, 512), np.uint8)
    mask[1:5, 100:124, 100:124] = 1
    outline = planning.Outline.of(mask, [5, 1, 1])
    assert planning.choose_spacing([outline], None, [5, 1, 1]) == [5, 2.25, 2.25]
    assert planning.choose_spacing([outline], None, [1, 1]) == [2.25, 2.25]


@pytest.mark.parametrize(
    ("preset", "dims", "classes", "expected"),
    [("fast", 2, 4, (True, 1)), ("fast", 2, 5, (True, 3)), ("fast", 3, 5, (False, 3)), ("paper", 2, 5, (False, 1))],
)
def test_only_the_fast_recipe_balances_and_thins_its_loss(preset, dims, classes, expected):
    labels = Labels({"background": 0, **{f"class {value}": value for value in range(1, classes)}})
    loss = find_recipe("tauflow", preset).loss(labels, dims)
    assert (loss.balanced, loss.stride) == expected
