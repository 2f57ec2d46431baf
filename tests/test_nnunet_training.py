"""The planner and the trainers, inside the real nnU-Net."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest
import torch
from models import assert_same_mask, organs
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder, load_summary_json
from nnunetv2.evaluation.find_best_configuration import find_best_configuration
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments, preprocess
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint, run_training
from PIL import Image
from scipy import ndimage

from monai_tauflow.bundle import load_model
from monai_tauflow.bundle.nnunet import ADAPTATION_KEY
from monai_tauflow.bundle.weights import read_tensors
from monai_tauflow.cli import main
from monai_tauflow.data.images import write_picture
from monai_tauflow.data.synthetic import generate, write_folder
from monai_tauflow.errors import UserError
from monai_tauflow.training import BundleTraining, planning
from monai_tauflow.training.batches import slices_of
from monai_tauflow.training.planning import choose_augmentation
from monai_tauflow.training.recipe import find_recipe
from monai_tauflow.training.run import Run
from monai_tauflow.training.store import Store
from nnunet_plugins import trainers
from nnunet_plugins.cases import load_cases
from nnunet_plugins.planner import with_patch
from nnunet_plugins.trainers.smn_trainers import SMNPaperTrainer

CPU = torch.device("cpu")
OURS, STOCK = "TauFlowPlans", "nnUNetPlans"
PICTURES, REGIONS, VOLUMES = "Dataset001_Pictures", "Dataset002_Regions", "Dataset003_Volumes"


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nnunet")
    with pytest.MonkeyPatch.context() as patch:
        for part in "raw", "preprocessed", "results":
            (folder / part).mkdir()
            patch.setenv(f"nnUNet_{part}", str(folder / part))
        for name in "TAUFLOW_MINUTES", "TAUFLOW_STEPS", "nnUNet_extTrainer":
            patch.delenv(name, raising=False)
        yield folder


def plan(number, planners=("TauFlowPlanner",), configurations=("2d",)):
    extractor = DatasetFingerprintExtractor(number, num_processes=1)
    extractor.num_foreground_voxels_for_intensitystats = 10**4  # the stock 10^8 take half a minute
    extractor.run()
    for planner in planners:
        preprocess([number], plan_experiments([number], planner), configurations, [1])


@pytest.fixture(scope="module")
def pictures(home):
    write_folder(home / "tissue", 6, 0, (160, 224))
    assert main(["convert", "folder", str(home / "tissue"), "--out", str(home / "raw" / PICTURES), "--test"]) == 0
    plan(1, ("TauFlowPlanner", "ExperimentPlanner"))
    (home / "large").mkdir()
    for name, shape in ("wide", (230, 330)), ("tall", (301, 255)):
        write_picture(home / "large" / f"{name}_0000.png", generate(np.random.default_rng(1), shape)[0])
    return PICTURES


@pytest.fixture(scope="module")
def regions(home):
    """Glands with a core, a black corner, and an unlabelled band across each picture."""
    write_folder(home / "cores", 5, 1, (72, 96))
    raw = home / "raw" / REGIONS
    assert main(["convert", "folder", str(home / "cores"), "--out", str(raw), "--test"]) == 0
    for file in (raw / "labelsTr").iterdir():
        mask = np.array(Image.open(file))
        mask[ndimage.binary_erosion(mask, iterations=4)], mask[30:40], mask[:8, :8] = 2, 3, 0
        Image.fromarray(mask).save(file)
    for file in (raw / "imagesTr").iterdir():
        image = np.array(Image.open(file))
        image[:8, :8] = 0
        Image.fromarray(image).save(file)
    labels = {"labels": {"background": 0, "gland": [1, 2], "core": 2, "ignore": 3}, "regions_class_order": [1, 2]}
    (raw / "dataset.json").write_text(json.dumps(json.loads((raw / "dataset.json").read_text()) | labels))
    plan(2)
    return REGIONS


@pytest.fixture(scope="module")
def volumes(home):
    raw, rng = home / "raw" / VOLUMES, np.random.default_rng(0)
    for case in range(5):
        affine = np.diag([1, 1, 1.5 + 0.1 * case, 1])
        for file, array in zip((f"imagesTr/v{case}_0000", f"labelsTr/v{case}"), organs(rng), strict=True):
            (raw / file).parent.mkdir(parents=True, exist_ok=True)
            scan = nibabel.Nifti1Image(array.T, affine)
            nibabel.save(scan.as_reoriented([[2, -1], [0, 1], [1, -1]]) if case % 2 else scan, raw / f"{file}.nii.gz")
    labels = {"background": 0, "left": 1, "right": 2}
    description = {"channel_names": {"0": "MR"}, "labels": labels, "numTraining": 5, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(description))
    plan(3, configurations=("2d", "3d_fullres", "3d_lowres"))
    return VOLUMES


def results(dataset, plans=OURS, configuration="2d", trainer="TauFlowTrainer"):
    return Path(os.environ["nnUNet_results"], dataset, f"{trainer}__{plans}__{configuration}")  # noqa: SIM112


def train(dataset, steps, fold=0, plans=OURS, configuration="2d", trainer="TauFlowTrainer", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAUFLOW_STEPS", str(steps or ""))
        run_training(dataset, configuration, fold, trainer, plans, device=CPU, **options)
    return results(dataset, plans, configuration, trainer) / f"fold_{fold}"


def make_trainer(dataset, plans=OURS, configuration="2d", trainer="TauFlowTrainer", fold=4):
    return get_trainer_from_args(dataset, configuration, fold, trainer, plans, device=CPU)


def command(name, words):
    return [Path(sys.executable).with_name(name), *words.split(), "-device", "cpu"]


def final(fold):
    return read_tensors(fold / "checkpoint_final.pth")


def summary(fold):
    return load_summary_json(str(fold / "validation" / "summary.json"))


def assert_same_weights(first, second):
    first, second = (
        {k: v for k, v in each["network_weights"].items() if k != ADAPTATION_KEY and ".novelty." not in k}
        for each in (first, second)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(pictures):
    """By the real command, which finds the trainer with no help."""
    words = f"1 2d 0 -tr TauFlowTrainer -p {OURS} --npz"
    subprocess.run(command("nnUNetv2_train", words), env=os.environ | {"TAUFLOW_STEPS": "60"}, check=True)
    return results(pictures) / "fold_0"


def assert_tauflow_agrees(tauflow, model, images, expected, folder):
    assert tauflow("export", model, "--format", "bundle", "--out", folder / "bundle")[0] == 0
    for number, source in enumerate((model, folder / "bundle")):
        assert tauflow("predict", source, images, "--out", folder / str(number))[0] == 0
        for case, mask in expected.items():
            assert_same_mask(np.array(Image.open(folder / str(number) / f"{case}.png")), mask)


def host_masks(fold, images):
    host = nnUNetPredictor(device=CPU, allow_tqdm=False)
    host.initialize_from_trained_model_folder(str(fold.parent), [fold.name.removeprefix("fold_")])
    return {
        file.stem.removesuffix("_0000"): host.predict_single_npy_array(*NaturalImage2DIO().read_images([file]))[0]
        for file in images.iterdir()
    }


def test_the_commands_learn_and_agree_with_tauflow(trained, home, tmp_path, tauflow):
    assert summary(trained)["foreground_mean"]["Dice"] > 0.7
    assert final(trained)["logging"]["mean_fg_dice"][-1] > 0.7
    assert {"checkpoint_best.pth", "progress.png", "debug.json"} < {file.name for file in trained.iterdir()}
    assert list(trained.glob("validation/*.npz"))
    words = f"-d 1 -c 2d -f 0 -tr TauFlowTrainer -p {OURS} -npp 1 -nps 1"
    subprocess.run([*command("nnUNetv2_predict", words), "-i", home / "large", "-o", tmp_path / "host"], check=True)
    expected = {case: np.array(Image.open(tmp_path / "host" / f"{case}.png")) for case in ("wide", "tall")}
    assert_tauflow_agrees(tauflow, trained, home / "large", expected, tmp_path)


def test_stock_plans_agree_with_tauflow(pictures, home, tmp_path, tauflow):
    fold = train(pictures, 40, "all", STOCK)
    assert len(summary(fold)["metric_per_case"]) == 6
    assert max(load_model(fold)[0].tiling.patch) < 330
    assert_tauflow_agrees(tauflow, fold, home / "large", host_masks(fold, home / "large"), tmp_path)


def test_the_planner_chooses_as_tauflow_train_does(trained, home, tmp_path):
    theirs = BundleTraining(home / "raw" / PICTURES, tmp_path, steps=1, fold="all").plan(Store(tmp_path)).spec
    ours = load_model(trained)[0]
    assert ours.preparation.spacing == theirs.preparation.spacing != [1, 1]
    assert ours.preparation.normalization == theirs.preparation.normalization
    assert (ours.preparation.resampling, ours.tiling) == (theirs.preparation.resampling, theirs.tiling)


def test_our_plans_fit_the_stock_network(pictures):
    trainer = make_trainer(pictures, trainer="nnUNetTrainer")
    stored = trainer.configuration_manager.configuration
    for patch in stored["patch_size"], [48, 80]:
        trainer.configuration_manager.configuration = with_patch(stored, patch)
        unet = trainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 3, 2, False)
        assert unet(torch.zeros(1, 3, *patch)).shape == (1, 2, *patch)


def test_the_best_configuration_is_found(trained):
    model = {"plans": OURS, "configuration": "2d", "trainer": "TauFlowTrainer"}
    found = find_best_configuration(1, [model], num_processes=1, folds=(0,))
    assert [*found["all_results"].values()] == pytest.approx([summary(trained)["foreground_mean"]["Dice"]])


@pytest.mark.parametrize(
    "options",
    [{"continue_training": True}, {"only_run_validation": True}, {"only_run_validation": True, "val_with_best": True}],
)
def test_a_finished_run_only_validates(trained, options):
    written = (trained / "checkpoint_final.pth").stat().st_mtime_ns
    (trained / "validation" / "summary.json").unlink()
    train(PICTURES, 99, **options)
    assert summary(trained)["foreground_mean"]["Dice"] > 0.7
    assert (trained / "checkpoint_final.pth").stat().st_mtime_ns == written


def test_a_stopped_run_resumes_to_the_same_weights(regions, monkeypatch):
    expected, step = final(train(regions, 8, fold=1)), Run.step

    def stop_midway(run):
        if run.budget.step == 5:
            raise KeyboardInterrupt
        return step(run)

    train(regions, 1, fold=1)  # its final checkpoint must not be taken for the stopped run's
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "step", stop_midway)
        train(regions, 8, fold=1)
    with pytest.raises(UserError, match="8 steps, not 9 steps"):
        train(regions, 9, fold=1, continue_training=True)
    resumed = final(train(regions, None, fold=1, continue_training=True))
    assert_same_weights(resumed, expected)
    assert resumed["logging"]["epoch_end_timestamps"][0] > expected["logging"]["epoch_end_timestamps"][-1]
    assert resumed["logging"]["train_losses"] == expected["logging"]["train_losses"]


@pytest.mark.parametrize(("began", "averaged"), [([], None), ([0], (0,))])
def test_a_run_resumes_with_its_own_flips_after_the_rules_have_changed(regions, monkeypatch, began, averaged):
    def stop(run):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(planning, "choose_flips", lambda *_: began)
        patch.setattr(Run, "step", stop)
        train(regions, 1, fold=1)
    monkeypatch.setattr(planning, "choose_flips", lambda *_: [0, 1])
    assert final(train(regions, None, fold=1, continue_training=True))["inference_allowed_mirroring_axes"] == averaged


def test_minutes_bound_training_and_validation(regions, monkeypatch):
    monkeypatch.setenv("TAUFLOW_MINUTES", "0.3")
    began = time.monotonic()
    fold = train(regions, None, fold="all")
    assert 6 < time.monotonic() - began < 60  # far from the default ten minutes; the bound itself is benchmarked
    assert len(summary(fold)["metric_per_case"]) == 5


def test_regions_with_an_ignore_label(regions, home, tmp_path, tauflow):
    fold, images = train(regions, 80), home / "raw" / REGIONS / "imagesTr"
    ours = summary(fold)
    assert ours["mean"][1, 2]["Dice"] > 0.5
    assert np.shape(final(fold)["logging"]["dice_per_class_or_region"])[1] == 2
    references, masks = str(home / "preprocessed" / REGIONS / "gt_segmentations"), str(fold / "validation")
    stock = compute_metrics_on_folder(references, masks, None, NaturalImage2DIO(), ".png", [(1, 2), 2], 3, 1)
    assert ours["metric_per_case"] == stock["metric_per_case"]
    assert ours["foreground_mean"] == pytest.approx(stock["foreground_mean"])
    assert_tauflow_agrees(tauflow, fold, images, host_masks(fold, images), tmp_path)


def test_background_outside_the_nonzero_area_is_trained(regions, tmp_path):
    dataset, _ = make_trainer(regions).get_tr_and_val_datasets()
    stored, (_, loaded) = (
        dataset.load_case(dataset.identifiers[0])[1][0],
        load_cases(dataset, Store(tmp_path), False)[0],
    )
    assert (stored[0, :8, :8] == -1).all() and (loaded[0, :8, :8] == 0).all()
    assert (loaded[0, 30:40] == 3).all()


def test_cases_beyond_the_memory_train_to_the_same_weights(regions, monkeypatch):
    expected, scarce = final(train(regions, 2, fold=4)), psutil.virtual_memory()._replace(available=10**5)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    assert_same_weights(final(train(regions, 2, fold=4)), expected)


def test_weights_carry_over_to_another_class_count(trained, regions, monkeypatch):
    description = Path(os.environ["nnUNet_preprocessed"], regions, "dataset.json")  # noqa: SIM112
    original = description.read_text()
    labels = {"labels": {"background": 0, "gland": 1, "core": 2, "ignore": 3}, "regions_class_order": None}
    description.write_text(json.dumps(json.loads(original) | labels))
    try:
        trainer = make_trainer(regions)
        maybe_load_checkpoint(trainer, False, False, str(trained / "checkpoint_final.pth"))
    finally:
        description.write_text(original)
    for key, weight in final(trained)["network_weights"].items():
        assert ".seg_layers." in key or torch.equal(trainer.network.state_dict()[key], weight)
    assert trainer.network.eval()(torch.zeros(1, 3, 64, 64)).shape[1] == 3


def test_the_paper_trainer_keeps_its_best_weights(regions):
    checkpoint = final(train(regions, 3, trainer="TauFlowPaperTrainer"))
    assert checkpoint["tauflow"]["network_args"]["preset"] == "paper"
    assert checkpoint["inference_allowed_mirroring_axes"] is None
    assert_same_weights(checkpoint, {"network_weights": checkpoint["tauflow"]["run"]["best"][2]})


def test_smn_adapts_in_nnunets_own_predictor_and_agrees_with_tauflow_when_both_are_off(
    pictures, home, tmp_path, tauflow, monkeypatch
):
    fold = train(pictures, 60, trainer="SMNTrainer")
    assert "Adaptation's gain" in next(fold.glob("training_log*")).read_text()
    checkpoint, masks = final(fold), []
    for steps in 0, 5:
        checkpoint["network_weights"][ADAPTATION_KEY] = {"steps": steps, "rate": 1.0}
        torch.save(checkpoint, fold / "checkpoint_final.pth")
        masks.append(host_masks(fold, home / "large"))
    assert (masks[0]["wide"] != masks[1]["wide"]).mean() > 0.002
    assert load_model(fold)[0].in_use.steps == 5

    monkeypatch.setenv("TAUFLOW_ADAPT", "0")
    assert tauflow("predict", fold, home / "large", "--out", tmp_path, "--no-adapt")[0] == 0
    for case, mask in host_masks(fold, home / "large").items():
        assert (mask == masks[0][case]).all()
        assert_same_mask(np.array(Image.open(tmp_path / f"{case}.png")), mask)


def test_the_smn_paper_trainer_takes_regions(regions, home, monkeypatch):
    monkeypatch.setattr(SMNPaperTrainer, "recipe", replace(SMNPaperTrainer.recipe, batch_size=2))
    host = nnUNetPredictor(device=CPU)
    host.initialize_from_trained_model_folder(str(train(regions, 1, trainer="SMNPaperTrainer").parent), [0])
    assert not host.network.memory.exclusive
    assert sum(weight.numel() for weight in host.network.parameters()) > 45e6


@pytest.mark.parametrize(
    ("configuration", "trainer"),
    [("3d_fullres", "TauFlowTrainer"), ("2d", "TauFlowTrainer"), ("3d_fullres", "SMNTrainer")],
)
def test_volumes(volumes, configuration, trainer, tmp_path, tauflow):
    fold = train(volumes, 50, configuration=configuration, trainer=trainer)
    (case,) = summary(fold)["metric_per_case"]
    predicted, reference = (nibabel.load(case[f"{part}_file"]) for part in ("prediction", "reference"))
    np.testing.assert_allclose(predicted.affine, reference.affine)
    assert ((predicted.get_fdata() > 0) == (reference.get_fdata() > 0)).mean() > 0.95  # a blank mask gives 0.91
    assert final(fold)["inference_allowed_mirroring_axes"] in (None, (0,))
    assert {*json.loads((fold.parent / "plans.json").read_text())["configurations"]} == {"2d", "3d_fullres"}
    spec = load_model(fold)[0]
    assert spec.network_args.get("fine", False) == (configuration == "3d_fullres")
    assert (spec.preparation.orientation, spec.preparation.axes, spec.preparation.spacing[-2:]) == (
        "SAR",
        [0, 1, 2],
        [1, 1],
    )
    file = Path(case["prediction_file"]).name
    image = Path(os.environ["nnUNet_raw"], volumes, "imagesTr", file.replace(".nii", "_0000.nii"))  # noqa: SIM112
    assert tauflow("predict", fold, image, "--out", tmp_path)[0] == 0
    if not spec.in_use:
        assert_same_mask(np.asarray(nibabel.load(tmp_path / file).dataobj), np.asarray(predicted.dataobj))


def test_single_slices_are_planned_in_their_own_plane(home):
    for part, array in zip(("images", "masks"), organs(np.random.default_rng(0)), strict=True):
        (home / "slices" / part).mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(array[10].T, np.diag([3, 3, 1, 1])), home / "slices" / part / "a.nii.gz")
    assert main(["convert", "folder", str(home / "slices"), "--out", str(home / "raw" / "Dataset009_Slices")]) == 0
    plan(9)
    plans = json.loads((home / "preprocessed" / "Dataset009_Slices" / f"{OURS}.json").read_text())
    assert (plans["transpose_forward"], [*plans["configurations"]]) == ([0, 1, 2], ["2d"])
    assert plans["configurations"]["2d"]["spacing"] == [3, 3]


def test_an_organ_in_one_slice_forbids_a_flip():
    rng, cases = np.random.default_rng(0), []
    for _ in range(8):
        mask = np.zeros((200, 16, 16), np.int8)
        mask[101, 6:10, 1:5] = 1
        cases.append((rng.normal(size=(1, *mask.shape)).astype(np.float32), mask))
    augmentation = choose_augmentation(cases, None, [64, 64], find_recipe("tauflow", "fast"))
    assert augmentation.flips == [0] and augmentation.rotation < 45


def test_unlabelled_slices_are_left_out():
    image, mask = np.zeros((1, 3, 4, 4), np.float32), np.full((3, 4, 4), 2)
    with pytest.raises(UserError, match="only the ignore label"):
        slices_of([(image, mask)], 2, ignore=2)
    mask[1, 0, 0] = 0
    assert len(slices_of([(image, mask)], 2, ignore=2)[0]) == 1


def test_the_external_route_needs_no_hook(pictures):
    code = """
import sys
sys.meta_path = [finder for finder in sys.meta_path if type(finder).__module__ != "nnunet_plugins.hook"]
from nnunetv2.run.run_training import run_training_entry
run_training_entry()
"""
    words = [sys.executable, "-c", code, *command("nnUNetv2_train", "1 2d 1 -tr TauFlowTrainer")[1:]]
    variables = {"TAUFLOW_STEPS": "2", "nnUNet_extTrainer": trainers.__path__[0]}
    assert f"from: {trainers.__path__[0]}" in subprocess.check_output(words, env=os.environ | variables, text=True)
    assert load_model(results(pictures, STOCK) / "fold_1")[0].network == "TauFlow"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"MINUTES": "soon"}, "TAUFLOW_MINUTES is 'soon'"),
        ({"MINUTES": "nan"}, "above zero"),
        ({"MINUTES": "0.001"}, "Give more than that"),
        ({"STEPS": "0"}, "TAUFLOW_STEPS is '0'"),
        ({"STEPS": "1.5"}, "whole number"),
        ({"MINUTES": "1", "STEPS": "1"}, "Unset one"),
    ],
)
def test_a_bad_length_is_refused(regions, monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(f"TAUFLOW_{name}", value)
    with pytest.raises(UserError, match=cause):
        make_trainer(regions).run_training()


def test_a_cascade_is_refused(volumes, home):
    plans = json.loads((home / "preprocessed" / volumes / f"{OURS}.json").read_text())
    plans["configurations"]["cascade"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_fullres"}
    (home / "preprocessed" / volumes / "Cascade.json").write_text(json.dumps(plans))
    with pytest.raises(UserError, match="cannot train the cascade"):
        make_trainer(volumes, "Cascade", "cascade")
