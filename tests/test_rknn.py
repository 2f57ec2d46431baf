"""The RK3588 export. Tests that build with rknn-toolkit2 skip unless `tauflow setup rknn` has been run."""

import copy
import json
import re
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from models import BLOBS, assert_same_mask, lively_network, picture, small_spec, write_blobs
from PIL import Image

from monai_tauflow.bundle import build_network, save_bundle
from monai_tauflow.bundle.spec import Adaptation, Normalization, Preparation, Tiling
from monai_tauflow.data.dataset import RawDataset
from monai_tauflow.data.images import write_picture
from monai_tauflow.errors import UserError
from monai_tauflow.export import export_onnx
from monai_tauflow.export.onnx import tile_graph
from monai_tauflow.export.rknn import environment, routine
from monai_tauflow.export.rknn.lowering import lower
from monai_tauflow.export.rknn.precision import int8_tensors
from monai_tauflow.export.rknn.proof import Judge
from monai_tauflow.export.rknn.simulator import read_log, simulate
from monai_tauflow.inferers import Predictor
from monai_tauflow.inferers.rknn_engine import RknnEngine, fingerprint, read_description
from monai_tauflow.inferers.torch_engine import Ensemble

needs_toolkit = pytest.mark.skipif(not environment.is_set_up(), reason="rknn-toolkit2 is missing: tauflow setup rknn")

SMN = small_spec(BLOBS, network="SMN", preparation=Preparation([Normalization("zscore")] * 3), tiling=Tiling([32, 64]))
LOG = """D RKNN: [01:02:03.456]          Network Layer Information Table
D RKNN: [01:02:03.456] ID OpType DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) RW(KB) FullName
D RKNN: [01:02:03.456] 0 InputOperator INT8 CPU \\ (1,3,8,8) 0/0/0 0 InputOperator:image
D RKNN: [01:02:03.456] 1 Conv INT8 NPU (1,3,8,8),(3,3,1,1) (1,3,8,8) 10/300/300 2{space}
D RKNN: [01:02:03.456] 2 ConvRelu FLOAT16 NPU (1,3,8,8),(4,3,3,3),... (1,4,8,8) 100/50/100 1022 Conv:/first
D RKNN: [01:02:03.456] 3 Log FLOAT16 CPU (1,4,8,8) (1,4,8,8) 0/0/0 0 Log:/second
D RKNN: [01:02:03.456] <<<<<<<< end
D RKNN: [01:02:03.456] 2 ConvRelu first.weight INT8 (4,3,3,3)
""".format(space=" ")


def blob(rng):
    rows, columns = np.indices((32, 64)) - rng.uniform([12, 16], [20, 48])[:, None, None]
    mask = np.hypot(rows, columns) < rng.uniform(9, 14)
    return (80 + 90 * mask + rng.normal(0, 10, (3, 32, 64))).clip(0, 255).astype(np.uint8), mask.astype(np.uint8)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("data"), blob)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    network, rng = build_network(SMN), np.random.default_rng(1)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(50):
        images, masks = (torch.tensor(np.stack(part)) for part in zip(*(blob(rng) for _ in range(4)), strict=True))
        images = torch.nn.functional.instance_norm(images.float())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images)["logits"], masks.long()).backward()
        optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "model"
    save_bundle(folder, SMN, [trained.state_dict()])
    return folder


@pytest.fixture(scope="module")
def tauflow_graph():
    network = Ensemble([lively_network(small_spec())])
    return network, tile_graph(network, [3, 48, 64])


@settings(max_examples=4, phases=[Phase.generate])
@given(st.integers(3, 100), st.integers(3, 100))
def test_lowering_keeps_the_logits_at_any_size(tauflow_graph, height, width):
    network, graph = tauflow_graph
    lowered = lower(graph, [3, height, width])
    tile = np.random.default_rng(0).standard_normal((1, 3, height, width), np.float32)
    (logits,) = onnxruntime.InferenceSession(lowered.SerializeToString()).run(None, {"image": tile})
    np.testing.assert_allclose(logits, network(torch.from_numpy(tile)), atol=1e-4)
    kinds = {node.op_type for node in lowered.graph.node}
    assert kinds & {"Log", "Shape", "MaxPool", "DepthToSpace"} == {"DepthToSpace"}


def test_each_attempt_at_int8_keeps_one_more_level_in_fp16(tauflow_graph):
    nodes = lower(tauflow_graph[1], [3, 48, 64]).graph.node
    names = [node.output[0] for node in nodes if node.op_type == "Conv"]
    part = re.compile(r"levels\.\d|decoder\.\d|head|complexity|$")
    parts = [{part.search(n)[0] for n in names if re.search(int8_tensors(False, levels), n)} for levels in range(3)]
    assert parts[0] - parts[1] == {"levels.0", "decoder.0", "head", "complexity"}
    assert parts[1] - parts[2] == {"levels.1", "decoder.1"}
    assert parts[2] == {"levels.2", "levels.3", "levels.4", "decoder.2", "decoder.3"}


def test_the_log_gives_every_operator_and_the_cost():
    placement = read_log(LOG.replace("300/300", "9/10") + LOG)  # a quantised model is built twice
    assert [operator.name for operator in placement.operators] == ["", "/first", "/second"]
    assert str(placement) == (
        "3 operators, 1 on the board's CPU (1 Log); "
        "400 cycles, 75% of them in INT8, and 1.0 MB of memory traffic a tile"
    )


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"E RKNN: [01:02:03.456] REGTASK: a field is too wide\n{LOG}", "REGTASK: a field is too wide"),
        (LOG.replace("0/0/0 0 Log", "? Log"), "cannot be read"),
        ("", "cannot be read"),
    ],
)
def test_a_log_with_a_fault_fails_the_build(log, cause):
    with pytest.raises(UserError, match=cause):
        read_log(log)


def test_the_proof_notices_a_graph_that_does_not_adapt(trained, data):
    trained = copy.deepcopy(trained)
    trained.decoder[0].fuse[1].running_var *= 30  # which adaptation undoes
    spec = SMN.adapting(Adaptation(variance=1))
    judge = Judge(spec, [trained], RawDataset.open(data))
    assert "which adapts to each whole image" in judge.prove(judge.by_tile.engine, "It")[-1]
    judge.model = plain = Predictor.from_networks(SMN, [trained], "cpu")  # as if no usual case were adapted to
    assert not judge.is_close(plain.engine)
    with pytest.raises(UserError, match="does not adapt as PyTorch does"):
        judge.prove(plain.engine, "It")


def test_mistakes_name_their_remedy_and_write_nothing(model, tauflow, tmp_path, monkeypatch):
    monkeypatch.setenv("TAUFLOW_RKNN", str(tmp_path / "toolkit"))
    out, command = tmp_path / "out", ("--format", "rknn", "--out", tmp_path / "out" / "model.rknn")
    spec = replace(SMN, network_args=SMN.network_args | {"spatial_dims": 3}, tiling=Tiling([16, 16, 16]))
    save_bundle(tmp_path / "3d", spec, [build_network(spec).state_dict()])
    assert "Run `tauflow setup rknn`" in tauflow("export", model, *command)[2]
    assert "Give --data" in tauflow("export", model, *command, "--int8")[2]
    assert "is a 3D network" in tauflow("export", tmp_path / "3d", *command)[2]
    assert "ends in .rknn" in tauflow("export", model, *command[:-1], out / "model.onnx")[2]
    assert not out.exists()
    out.mkdir()
    (out / "model.rknn.json").write_text("mine")
    assert "model.rknn.json already exists" in tauflow("export", model, *command)[2]


def test_setup_leaves_a_folder_that_is_not_its_own(tauflow, tmp_path, monkeypatch):
    monkeypatch.setenv("TAUFLOW_RKNN", str(tmp_path))
    (tmp_path / "pyvenv.cfg").touch()
    assert "holds something else" in tauflow("setup", "rknn")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["pyvenv.cfg"]


def test_setup_names_an_interpreter_that_is_missing(tauflow, tmp_path, monkeypatch):
    monkeypatch.setenv("TAUFLOW_RKNN", str(tmp_path / "toolkit"))
    assert "no interpreter python3.99" in tauflow("setup", "rknn", "--python", "python3.99")[2]
    assert not any(tmp_path.iterdir())


def test_a_file_runs_only_with_its_own_description(tauflow, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rknnlite.api", None)
    file = tmp_path / "model.rknn"
    command = "predict", file, tmp_path, "--out", tmp_path / "masks"
    file.write_bytes(b"one")
    assert "needs model.rknn.json beside it" in tauflow(*command)[2]
    (tmp_path / "model.rknn.json").write_text(json.dumps({"sha256": fingerprint(file), "tauflow": SMN.to_json()}))
    assert "runs on an RK3588 board" in tauflow(*command)[2]
    assert "is built in (none)" in tauflow(*command, "--adaptation", "statistics")[2]
    assert "on the NPU only" in tauflow(*command, "--device", "cpu")[2]
    file.write_bytes(b"another")
    assert "does not describe model.rknn" in tauflow(*command)[2]


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from Linux")
def test_the_board_runner_needs_only_the_packages_in_the_docs(model, tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "rk3588.md").read_text()
    allowed = {*" ".join(re.findall(r"^pip install ([a-z][^#\n]*)", page, re.M)).split(), "protobuf", "monai-tauflow"}
    missing = {module for module, names in packages_distributions().items() if not allowed & {*map(str.lower, names)}}
    assert {"torch", "monai", "scipy"} <= missing
    export_onnx(model, tmp_path / "model.onnx")
    image = blob(np.random.default_rng(2))[0]
    write_picture(tmp_path / "a.png", image)
    script = f"import sys; sys.modules |= dict.fromkeys({missing} - sys.stdlib_module_names)\n"
    script += "from monai_tauflow.cli import main; sys.exit(main())"
    words = ["board", "model.onnx", "a.png", "--out", "masks", "--seconds", "0.05"]
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_same_mask(np.array(Image.open(tmp_path / "masks" / "a.png")), Predictor.load(model).predict(image))
    assert len(re.findall(r" [1-9][\d.]* frames a second", done.stdout)) == 3
    assert 20 < int(re.search(r"peak memory +(\d+) MB", done.stdout)[1]) < 200


@needs_toolkit
def test_tauflow_in_int8_stays_on_the_npu(tauflow_graph):
    network, graph = tauflow_graph
    tile = torch.nn.functional.instance_norm(torch.tensor(picture((224, 224))[None]).float())
    with simulate(lower(graph, [3, 224, 224]), int8_tensors(adapts=False), tile.numpy()) as built:
        logits = RknnEngine(built).logits(tile[0].numpy())
    assert built.placement.off_npu == []
    assert built.placement.int8_share > 0.85 and 5e5 < built.placement.cycles < 1.1e6
    true = network(tile)[0].numpy()
    assert 0 < np.abs(logits - true).mean() < 0.1 * np.abs(true).mean()


@needs_toolkit
def test_int8_is_recovered_and_written_with_its_description(trained, data, tauflow, tmp_path):
    model, out, weights = tmp_path / "model", tmp_path / "model.rknn", copy.deepcopy(trained.state_dict())
    weights["decoder.0.fuse.1.weight"][0] *= 500  # the same function, but 8 bits leave nothing of the other channels
    weights["decoder.0.fuse.1.bias"][0] *= 500
    weights["head.seg_layers.weight"][:, 0] /= 500
    save_bundle(model, SMN, [weights])
    status, printed, error = tauflow("export", model, "--format", "rknn", "--int8", "--data", data, "--out", out)
    assert status == 0, error
    assert "with 1 level(s) in FP16" in printed and "with 2 level" not in printed
    assert "none on the board's CPU" in printed and float(re.search(r"Dice is ([\d.]+)", printed)[1]) > 90
    assert out.read_bytes().startswith(b"RKNN") and read_description(out) == SMN
    stored = json.loads((tmp_path / "model.rknn.json").read_text())
    assert {(each["device"], each["precision"]) for each in stored["operators"]} == {
        ("NPU", "INT8"),
        ("NPU", "FLOAT16"),
    }


@needs_toolkit
def test_a_build_with_other_masks_leaves_no_file(model, data, tauflow, tmp_path, monkeypatch):
    torch.manual_seed(0)
    other = tile_graph(torch.nn.Conv2d(3, 2, 1), [3, 32, 64])
    monkeypatch.setattr(routine, "npu_graph", lambda *_: lower(other, [3, 32, 64]))
    status, _, error = tauflow("export", model, "--format", "rknn", "--data", data, "--out", tmp_path / "model.rknn")
    assert status == 1 and "was not written: FP16" in error
    assert list(tmp_path.iterdir()) == []
