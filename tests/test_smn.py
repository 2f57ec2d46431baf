"""SMN's parts against the paper's equations."""

import math

import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity as peer_similarity
from torch.nn import functional
from torch.testing import assert_close

from monai_tauflow.losses import SMNLoss
from monai_tauflow.losses.entropy import entropy_map, entropy_maps, structural_similarity
from monai_tauflow.networks import SMN
from monai_tauflow.networks.control import ControlNeurons


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dims", [2, 3])
def test_the_presets_keep_to_their_sizes(dims):
    with torch.device("meta"):
        fast, paper = (sum(p.numel() for p in SMN(dims, 3, 2, preset).parameters()) for preset in ("fast", "paper"))
    assert fast <= {2: 350_000, 3: 500_000}[dims]
    assert paper == pytest.approx(47.5e6, rel=0.02)


@pytest.mark.parametrize("self_activation", [True, False])
def test_a_control_neuron_is_equation_13(self_activation):
    neurons, x, signal = ControlNeurons(2, 3, self_activation), torch.randn(2, 3, 4, 5), torch.randn(2, 3)
    for weight in neurons.parameters():
        torch.nn.init.normal_(weight)
    gate = torch.sigmoid(2 * neurons.steepness * (signal[..., None, None] - neurons.threshold))
    if self_activation:
        bar = x.mean((2, 3), keepdim=True) + neurons.z * x.std((2, 3), keepdim=True, correction=0)
        gate = gate + torch.sigmoid(2 * neurons.self_steepness * (x - bar))
    assert_close(neurons(x, signal), x * gate, atol=1e-4, rtol=0)


def test_a_steep_closed_neuron_passes_only_what_stands_out():
    neurons = ControlNeurons(2, 1, True)
    neurons.steepness.data.fill_(50)
    neurons.self_steepness.data.fill_(50)
    x = torch.tensor([1.0, 1, 1, 9]).reshape(1, 1, 2, 2)
    assert_close(neurons(x, torch.tensor([[-1.0]])).flatten(), torch.tensor([0.0, 0, 0, 9]))


def test_densities_sum_to_one_and_drive_the_neurons_through_m():
    network, signals = SMN(2, 1, 4).eval(), []
    for neurons in network.memory.neurons:
        neurons.register_forward_hook(lambda _, inputs, __: signals.insert(0, inputs[1]))
    maps = network.maps(torch.randn(2, 1, 64, 64))
    assert_close(maps["density"].sum(1), torch.ones(2))
    assert_close(maps["density"], maps["activation_maps"].softmax(1).mean((2, 3)))
    assert_close(torch.cat(signals, 1), maps["density"] @ network.memory.matrix)


def test_the_entropy_map_is_theorem_1():
    maps, logits = torch.randn(2, 3, 2, 2), torch.randn(2, 3, 16, 16)
    shares = maps.exp() / maps.exp().sum(1, keepdim=True)
    of_segmentation, of_maps = entropy_maps(logits, maps, 8, exclusive=True)
    assert_close(of_maps, -(shares * shares.log()).sum(1, keepdim=True) / math.log(3))
    assert_close(of_segmentation, entropy_map(functional.avg_pool2d(logits.softmax(1), 8), True))
    assert entropy_map(torch.tensor([[0.0, 1.0]]), True) == 0
    assert_close(entropy_map(torch.tensor([[0.5, 1.0]]), exclusive=False), torch.tensor([[0.5]]))


@pytest.mark.parametrize("shape", [(12, 9), (7, 8, 9)])
def test_ssim_is_scikit_images(shape):
    x, y = torch.rand(2, 1, 1, *shape).double()
    inner = structural_similarity(x, y)[0, 0][(slice(2, -2),) * len(shape)]
    options = {"win_size": 5, "data_range": 1, "use_sample_covariance": False}
    assert inner.mean().item() == pytest.approx(peer_similarity(x[0, 0].numpy(), y[0, 0].numpy(), **options))


def test_the_paper_loss_is_its_three_terms():
    outputs, masks = SMN(2, 1, 3)(torch.randn(2, 1, 64, 32)), torch.randint(3, (2, 1, 64, 32))
    true_density = torch.tensor(np.array([np.bincount(mask.flatten()) / mask.numel() for mask in masks])).float()
    expected = {
        "main": functional.cross_entropy(outputs["logits"], masks[:, 0]),
        "similarity": 1
        - structural_similarity(*entropy_maps(outputs["logits"], outputs["activation_maps"], 8, True)).mean(),
        "density": (outputs["density"] - true_density).norm(dim=1).mean(),
    }
    assert_close(SMNLoss("paper").terms(outputs, masks), expected)
