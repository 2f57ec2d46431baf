import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window

from monai_tauflow.bundle.spec import Tiling
from monai_tauflow.inferers.tiling import Tiles, gaussian_weights, window_starts

overlaps = st.sampled_from([0, 0.25, 0.5, 0.75])


@st.composite
def cases(draw):
    dims = draw(st.integers(2, 3))
    shape, patch = (draw(st.tuples(*[st.integers(low, high)] * dims)) for low, high in ((1, 15), (4, 9)))
    flips = draw(st.lists(st.integers(0, dims - 1), unique=True))
    image = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    return image, Tiling(list(patch), draw(overlaps), flips=flips)


@given(st.integers(1, 300), st.integers(0, 2000), overlaps)
def test_windows_are_nnunets(size, extra, overlap):
    expected = compute_steps_for_sliding_window((size + extra,), (size,), 1 - overlap)[0]
    assert window_starts(size + extra, size, overlap) == expected


@pytest.mark.parametrize("patch", [(48, 64), (33, 7), (8, 13, 20)])
def test_weights_are_nnunets(patch):
    expected = compute_gaussian(patch, dtype=torch.float64, device=torch.device("cpu"))
    np.testing.assert_allclose(gaussian_weights(patch), expected, rtol=1e-5)


@given(cases(), st.integers(1, 3000))
def test_a_pixelwise_network_sees_no_seams_and_batches_stay_in_bounds(case, budget):
    image, tiling = case
    tiles = Tiles(image, tiling, budget)
    assert all(list(batch.shape[2:]) == tiling.patch for batch in tiles)
    assert all(len(batch) == 1 or batch[:, 0].size <= budget for batch in tiles)
    np.testing.assert_allclose(tiles.merge(batch[:, :1] * 2 + 1 for batch in tiles), image[:1] * 2 + 1, atol=1e-4)


def test_padding_is_even_with_the_odd_pixel_last():
    (batch,) = Tiles(np.ones((1, 1, 2), np.float32), Tiling([3, 5]))
    assert batch[0, 0].tolist() == [[0, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 0]]


def test_flips_share_a_batch_and_are_averaged():
    tiles = Tiles(np.zeros((1, 2, 2), np.float32), Tiling([2, 2], flips=[0, 1]))
    (batch,) = tiles
    assert len(batch) == 4
    assert tiles.merge([batch + np.float32([[8, 0], [0, 0]])]).tolist() == [[[2, 2], [2, 2]]]
