import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from models import assert_same_mask, lively_network, picture, small_spec
from PIL import Image
from torch import nn

from monai_tauflow import networks
from monai_tauflow.bundle import save_bundle
from monai_tauflow.data.images import write_mask, write_picture
from monai_tauflow.errors import UserError
from monai_tauflow.export import export_onnx, write_onnx
from monai_tauflow.inferers import Predictor
from monai_tauflow.inferers.onnx_engine import open_session

SPEC = small_spec(folds=["0", "1"], terms="$5 a copy")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_bundle(folder, SPEC, [lively_network(SPEC, seed).state_dict() for seed in range(2)])
    return folder


@pytest.fixture(scope="module")
def exported(model):
    export_onnx(model, model / "model.onnx")
    return model / "model.onnx"


class Pointwise(nn.Module):
    """Predicts background everywhere, and can be given a fault that only its export has."""

    def __init__(self, fault=None, **_):
        super().__init__()
        self.fault, self.layer = fault, nn.Conv2d(3, 3, 1)
        self.layer.bias.data = torch.tensor([50.0, 0, 0])

    def forward(self, image):
        if self.fault == "size":
            return self.layer(image) + float(image.shape[-1])
        return self.layer(image) * (1.1 if self.fault == "scale" and torch.jit.is_tracing() else 1)


@pytest.fixture
def pointwise(tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "Pointwise", Pointwise, raising=False)

    def save(fault=None):
        spec = small_spec(network="Pointwise", network_args={"fault": fault})
        save_bundle(tmp_path / "pointwise", spec, [Pointwise().state_dict()])
        return tmp_path / "pointwise"

    return save


def test_the_file_holds_the_spec_and_takes_any_batch_and_size(exported):
    assert Predictor.load(exported).spec == SPEC
    assert onnx.load(exported).opset_import[0].version <= 19
    assert open_session(exported, 1).run(None, {"image": np.ones((3, 3, 37, 90), "f4")})[0].shape == (3, 3, 37, 90)


def test_the_file_gives_the_bundles_mask_without_torch_or_monai(model, exported, tmp_path):
    image = picture((90, 131), seed=5)
    write_picture(tmp_path / "a.png", image)
    script = (
        "import os, sys; from monai_tauflow.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'torch', 'monai', 'nnunetv2', 'scipy'} & set(sys.modules);"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    words = ["predict", exported, tmp_path / "a.png", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    assert_same_mask(np.array(Image.open(tmp_path / "out/a.png")), Predictor.load(model).predict(image))


def test_the_command_proves_on_the_users_images_and_overwrites_only_when_asked(tauflow, pointwise, tmp_path):
    data, out = tmp_path / "data", tmp_path / "model.onnx"
    write_mask(data / "labelsTr/a.png", np.zeros((40, 33), np.uint8))
    (data / "imagesTr").mkdir()
    write_picture(data / "imagesTr/a_0000.png", picture((40, 33)))
    description = {"channel_names": dict(enumerate("RGB")), "labels": SPEC.labels.names, "file_ending": ".png"}
    (data / "dataset.json").write_text(json.dumps(description))
    out.write_text("mine")
    words = ["export", pointwise(), "--format", "onnx", "--data", data, "--out", out]
    assert "--overwrite" in tauflow(*words)[2] and out.read_text() == "mine"
    status, output, _ = tauflow(*words, "--overwrite")
    assert status == 0 and f"1 images of {data}" in output and "100.000% of pixels" in output
    assert Predictor.load(out).spec.network == "Pointwise"


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("fault", ["scale", "size"])
def test_a_wrong_export_fails_though_its_blank_masks_agree(tauflow, pointwise, tmp_path, fault):
    status, _, errors = tauflow("export", pointwise(fault), "--format", "onnx", "--out", tmp_path / "out/model.onnx")
    assert status == 1 and "100.000% of pixels" in errors
    assert not any((tmp_path / "out").iterdir())


def test_a_bare_network_is_not_taken_for_a_model(tmp_path):
    write_onnx(Pointwise(), tmp_path / "bare.onnx", (3, 8, 8))
    with pytest.raises(UserError, match="tauflow export"):
        Predictor.load(tmp_path / "bare.onnx")


def test_mistakes_are_named(tauflow, model, exported, tmp_path):
    for words, cause in [
        ([model, "--format", "onnx", "--out", tmp_path / "model.pt"], ".onnx"),
        ([model, "--format", "onnx", "--out", tmp_path / "a.onnx", "--data", tmp_path], "dataset.json"),
        ([exported, "--format", "onnx", "--out", tmp_path / "a.onnx"], "neither a bundle"),
        ([model, "--format", "bundle", "--out", tmp_path / "copy"], "a bundle already"),
    ]:
        status, _, errors = tauflow("export", *words)
        assert status == 1 and cause in errors
    assert not any(tmp_path.iterdir())
