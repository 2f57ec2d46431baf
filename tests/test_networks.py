import inspect
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from monai_tauflow.errors import UserError
from monai_tauflow.losses import SMNLoss, TauFlowLoss
from monai_tauflow.networks import SMN, TauFlow, for_inference

NETWORKS = [TauFlow, SMN, partial(TauFlow, control=True)]
SWITCHES = [
    {"sequence": False},
    {"auxiliary": False},
    {"position": "none"},
    {"groups": 1},
    {"groups": 1, "attention": False},
    *({part: False} for part in ("initial_state", "complexity", "refinement", "attention", "cell")),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def size(network):
    return sum(weight.numel() for weight in network.parameters())


def without_gradient(network, dims):
    shape = (33, 48, 40)[-dims:] if len(network.decoder) > 2 else (9, 16, 12)[-dims:]
    loss = SMNLoss() if isinstance(network, SMN) else TauFlowLoss()
    loss(network(torch.randn(2, 2, *shape)), torch.randint(3, (2, 1, *shape))).backward()
    return [name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()]


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("build", NETWORKS)
def test_every_parameter_gets_a_gradient(build, dims, preset):
    assert without_gradient(build(dims, 2, 3, preset), dims) == []


@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_a_part_that_is_switched_off_leaves_no_parameter_behind(switches):
    network = TauFlow(2, 2, 3, **switches)
    assert size(network) < size(TauFlow(2, 2, 3))
    assert without_gradient(network, 2) == []
    assert network.eval()(torch.randn(1, 2, 20, 30)).shape == (1, 3, 20, 30)


def test_stdp_can_be_switched_off():
    image, masks = torch.randn(2, 1, 64, 64), torch.randint(2, (2, 1, 64, 64))
    on, off = (TauFlowLoss().terms(TauFlow(2, 1, 2, stdp=stdp)(image), masks).keys() for stdp in (True, False))
    assert on - off == {"stdp"}


@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=3),
    st.integers(1, 5),
    st.integers(1, 7),
    st.sampled_from([*NETWORKS, partial(TauFlow, preset="paper")]),
)
def test_any_size_channels_and_classes(shape, channels, classes, build):
    with torch.inference_mode():
        logits = build(len(shape), channels, classes).eval()(torch.randn(1, channels, *shape))
    assert logits.shape == (1, classes, *shape)
    assert logits.isfinite().all()


def test_the_presets_keep_to_their_sizes():
    assert size(TauFlow(2, 3, 20)) <= 350_000
    assert size(TauFlow(3, 4, 14)) <= 500_000
    paper = TauFlow(2, 3, 1, "paper")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        paper(torch.randn(1, 3, 224, 224))
    assert size(paper) == pytest.approx(0.33e6, rel=0.1)
    assert counter.get_total_flops() / 2 == pytest.approx(4.19e9, rel=0.1)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("build", NETWORKS)
def test_folding_and_batching_change_nothing(build, dims):
    network, images = build(dims, 2, 3), torch.randn(3, 2, *(20, 40, 50)[-dims:])
    network(images * 2 + 1)  # moves the running statistics
    folded = for_inference(network)
    assert network.training
    assert not any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in folded.modules())
    assert_close(folded(images), torch.cat([network.eval()(image[None]) for image in images]))


def test_labels_cannot_enter_the_network():
    assert list(inspect.signature(TauFlow.forward).parameters) == ["self", "image"]


@pytest.mark.parametrize("build", NETWORKS)
def test_whatever_depends_on_the_classes_is_marked_for_nnunet(build):
    two, five = (build(2, 3, classes).state_dict() for classes in (2, 5))
    assert {key for key in two if two[key].shape != five[key].shape} == {key for key in two if ".seg_layers." in key}


def test_a_bundle_config_finds_the_network_and_the_loss_by_their_short_names():
    from monai.bundle import ConfigParser

    parser = ConfigParser(
        {
            "imports": ["$import monai_tauflow.networks", "$import monai_tauflow.losses"],
            "network": {"_target_": "TauFlow", "spatial_dims": 2, "in_channels": 1, "out_channels": 2},
            "loss": {"_target_": "TauFlowLoss"},
        }
    )
    assert isinstance(parser.get_parsed_content("network"), TauFlow)
    assert isinstance(parser.get_parsed_content("loss"), TauFlowLoss)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"preset": "quick"}, "fast or paper"), ({"atention": False}, "no option atention"), ({"steps": 0}, "positive")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        TauFlow(2, 3, 2, **options)
