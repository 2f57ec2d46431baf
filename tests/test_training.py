"""Training a bundle, through the command and through MONAI."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from monai_tauflow.bundle import folder as bundle_folder
from monai_tauflow.bundle.folder import read_spec
from monai_tauflow.bundle.models import SHIPPED_FOLDER
from monai_tauflow.bundle.spec import FORMAT_VERSION
from monai_tauflow.data.convert import convert
from monai_tauflow.data.dataset import RawDataset
from monai_tauflow.data.images import write_mask
from monai_tauflow.data.synthetic import write_folder
from monai_tauflow.errors import UserError
from monai_tauflow.files import read_json
from monai_tauflow.inferers import Predictor
from monai_tauflow.metrics import dice_by_class, mean_dice
from monai_tauflow.training import BundleTraining, batches, closing, planning, workflow
from monai_tauflow.training.run import Run


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_folder(folder / "source", 12, seed=0, shape=(64, 96))
    return convert("folder", folder / "source", folder / "set")


def weights(model):
    return torch.load(model / "models" / "model.pt", weights_only=True)


@pytest.fixture
def disturb(monkeypatch):
    """Saves after every step, and has `action` deal with the images of step `at`."""

    def arrange(at, action):
        draw = batches.Batches.draw

        def disturbed(self, step):
            images, masks = draw(self, step)
            if step == at:
                monkeypatch.undo()
                action(images)
            return images, masks

        monkeypatch.setattr(workflow, "CHECKPOINT_SECONDS", 0)
        monkeypatch.setattr(batches.Batches, "draw", disturbed)

    return arrange


def interrupt(_):
    raise KeyboardInterrupt


def test_the_demo_learns_and_exports(tauflow, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    status, output, _ = tauflow("demo", "--out", tmp_path / "demo", "--steps", 80)
    assert status == 0
    assert all(word in output for word in ("working size", "patch", "normalisation", "flips", "Validation Dice"))
    assert (tmp_path / "demo" / "result.png").is_file()
    assert "<h2>A real picture</h2>" in (tmp_path / "demo" / "result.html").read_text(encoding="utf-8")

    data = RawDataset.open(tmp_path / "demo" / "dataset")
    exported = Predictor.load(tmp_path / "demo" / "model.onnx")
    held_out = map(data.load, data.split(None)[1])
    dice = mean_dice([dice_by_class(exported.predict(image), mask, data.labels) for image, mask, _ in held_out])
    assert dice > 0.8
    record = read_json(tmp_path / "demo" / "model" / "configs" / "metadata.json")["training"]
    assert record["validation_dice"] == pytest.approx(dice, abs=1e-3)
    assert tauflow("demo", "--out", tmp_path / "demo")[0] == 1


def test_an_interrupted_run_resumes_to_the_very_same_weights(tauflow, dataset, tmp_path, disturb):
    assert tauflow("train", dataset, "--out", tmp_path / "whole", "--steps", 6)[0] == 0
    disturb(3, interrupt)
    command = ("train", dataset, "--out", tmp_path / "resumed", "--steps", 6)
    assert tauflow(*command)[0] == 130
    status, _, error = tauflow(*command, "--seed", 1)
    assert (status, "other seed" in error) == (1, True)
    assert "Resuming at step 3" in tauflow(*command)[1]
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [path.name for path in (tmp_path / "resumed" / "models").glob("*.pt")] == ["model.pt"]


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_weights(tauflow, dataset, tmp_path, disturb):
    disturb(2, lambda images: images.fill_(torch.nan))
    with pytest.raises(UserError, match="loss became nan"):
        BundleTraining(dataset, tmp_path, steps=4).run()
    assert "Resuming at step 2" in tauflow("train", dataset, "--out", tmp_path, "--steps", 4, "--overwrite")[1]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_checkpoint_that_cannot_resume_is_named_and_kept(tauflow, dataset, tmp_path):
    (path := tmp_path / "models/unfinished.pt").parent.mkdir()
    newer = {"settings": {}, "spec": {"format_version": FORMAT_VERSION + 1}}
    for content, remedy in (newer, "update monai-tauflow"), ({"weight": 1}, "Delete it"), (Exception(), "Delete it"):
        torch.save(content, path)
        status, _, error = tauflow("train", dataset, "--out", tmp_path, "--steps", 1, "--overwrite")
        assert status == 1 and str(path) in error and remedy in error and path.is_file()


def test_a_run_is_interrupted_again_after_a_save_that_was_cut_short(tauflow, dataset, tmp_path, disturb):
    command = ("train", dataset, "--out", tmp_path / "model", "--steps", 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundle_folder, "_install", interrupt)
        disturb(1, interrupt)
        assert tauflow(*command)[0] == 130
    disturb(2, interrupt)
    assert tauflow(*command)[0] == 130
    assert read_json(tmp_path / "model/configs/metadata.json")["training"]["steps"] == 2


def test_a_validation_case_that_cannot_be_prepared_is_named_before_training(tauflow, dataset, tmp_path, monkeypatch):
    def short_of_channels(case, *rest, to_working=closing.to_working):
        return to_working(case._replace(image=case.image[:1]), *rest)

    monkeypatch.setattr(closing, "to_working", short_of_channels)
    monkeypatch.setattr(closing, "sample", lambda _: [])  # as for a case that tuning does not use
    status, output, error = tauflow("train", dataset, "--out", tmp_path, "--steps", 1)
    assert status == 1 and f"{RawDataset.open(dataset).split(None)[1][0]}_0000.png: The image has shape" in error
    assert "Training" not in output


def test_nothing_is_overwritten_unasked(tauflow, dataset, tmp_path):
    command = ("train", dataset, "--out", tmp_path / "model", "--steps", 1)
    tauflow(*command)
    first = weights(tmp_path / "model")
    assert "already holds a trained model" in tauflow(*command, "--seed", 1)[2]
    assert_close(weights(tmp_path / "model"), first)
    assert tauflow(*command, "--seed", 1, "--overwrite")[0] == 0
    assert any((tensor != first[key]).any() for key, tensor in weights(tmp_path / "model").items())

    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "LICENSE").write_text("mine")
    assert "not a model" in tauflow("train", dataset, "--out", tmp_path / "project", "--overwrite")[2]
    assert (tmp_path / "project" / "LICENSE").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--fold", 9], "no fold 9"),
        (["--size", 3], "size is 3"),
        (["--minutes", 1e-5], "Give more"),
        (["--seed", -1], "seed"),
        (["--network-args", '{"attention": "false"}'], "of type bool"),
        (["--network-args", '{"spatial_dims": 3}'], "Leave that out"),
    ],
)
def test_bad_options_get_one_line(tauflow, dataset, tmp_path, options, cause):
    status, _, error = tauflow("train", dataset, "--out", tmp_path, *options)
    assert (status, error.count("\n"), cause in error) == (1, 1, True)


def test_the_paper_recipe_stops_early_with_its_best_weights(dataset, tmp_path, monkeypatch):
    seen, note = [], Run.score
    monkeypatch.setattr(Run, "score", lambda run, dice: note(run, seen.append(dice) or dice))
    training = BundleTraining(dataset, tmp_path, preset="paper", steps=500, size=32, fold=0)
    training.recipe = replace(training.recipe, patience=2)
    record = training.run()
    assert record["steps"] < 500
    assert record["validation_dice"] == pytest.approx(max(seen)) != seen[-1]
    assert read_spec(tmp_path).preparation.size == [32, 32]
    data, predictor = RawDataset.open(dataset), Predictor.load(tmp_path)
    scores = [dice_by_class(predictor.predict(x), y, data.labels) for x, y, _ in map(data.load, data.split(0)[1])]
    assert mean_dice(scores) == pytest.approx(record["validation_dice"])


def test_a_model_trained_further_takes_the_new_pictures_resolution(tauflow, tmp_path):
    write_folder(tmp_path / "source", 2, 0, (64, 64))
    for mpp, start in (0.5, ()), (0.25, ("--from", tmp_path / "model0.5")):
        tauflow("convert", "folder", tmp_path / "source", "--out", tmp_path / f"set{mpp}", "--mpp", mpp)
        tauflow("train", tmp_path / f"set{mpp}", "--out", tmp_path / f"model{mpp}", "--steps", 1, *start)
        assert read_spec(tmp_path / f"model{mpp}").preparation.microns_per_pixel == mpp


def test_a_model_is_trained_further_as_it_is(tauflow, dataset, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert tauflow("train", dataset, "--out", first, "--steps", 1, "--size", 48, "--network=smn", "--seed=5")[0] == 0
    assert "Leave those options out" in tauflow("train", dataset, "--out", second, "--from", first, "--size", 64)[2]
    assert "another folder" in tauflow("train", dataset, "--out", first, "--from", first, "--overwrite")[2]
    assert tauflow("train", dataset, "--out", second, "--steps", 1, "--from", first)[0] == 0
    assert (read_spec(second).network, read_spec(second).preparation) == ("SMN", read_spec(first).preparation)
    before, after = (torch.load(model / "models/model.pt")["encoder.levels.1.0.0.weight"] for model in (first, second))
    assert 0 < (after - before).norm() < 0.05 * before.norm()


def test_help_answers_without_torch():
    code = (
        "import sys, contextlib; from monai_tauflow.cli import COMMANDS, main\n"
        "for words in [[], *([name] for name in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): main([*words, '--help'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert (
        "--minutes" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_a_run_by_the_clock_finishes_its_schedule_and_tunes(tauflow, dataset, tmp_path):
    status, output, _ = tauflow(
        "train", dataset, "--out", tmp_path, "--network", "smn", "--fold", "all", "--minutes", 0.4
    )
    assert status == 0
    assert "Adaptation's gain" in output and "training cases (clean" in output
    assert read_json(tmp_path / "configs" / "metadata.json")["training"]["validation_dice"] > 0.5


def test_one_case_cannot_judge_adaptation(tauflow, dataset, tmp_path):
    assert "cannot judge adaptation" in tauflow("train", dataset, "--out", tmp_path, "--steps", 1)[1]
    assert not read_spec(tmp_path).adaptation


def test_training_in_a_bundle_keeps_the_users_edits(dataset, tmp_path):
    bundle = shutil.copytree(SHIPPED_FOLDER / "tauflow_glas", tmp_path / "b", ignore=shutil.ignore_patterns("models"))
    for name in "configs/train.json", "docs/README.md":
        (bundle / name).write_text("mine")
    BundleTraining(dataset, bundle, steps=1).run()
    assert (bundle / "configs/train.json").read_text() == "mine"
    assert {path.name: path.read_text() for path in bundle.rglob("*.edited*")} == {"README.md.edited": "mine"}


def test_blank_masks_are_refused(tauflow, dataset, tmp_path):
    blank = shutil.copytree(dataset, tmp_path / "blank")
    for path in (blank / "labelsTr").iterdir():
        write_mask(path, np.zeros((64, 96), np.uint8))
    assert "marks anything" in tauflow("train", blank, "--out", tmp_path / "model")[2]


def test_a_mistake_under_monais_command_has_no_traceback(tmp_path):
    config = SHIPPED_FOLDER / "tauflow_glas" / "configs" / "train.json"
    words = ["-m", "monai.bundle", "run", "--config_file", config, "--dataset_dir", "nope", "--output_dir", "2024"]
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1 and "nope is not a folder" in result.stderr and "Traceback" not in result.stderr


def test_three_grey_frames_are_not_taken_for_one_colour_picture(tauflow, dataset, tmp_path):
    BundleTraining(dataset, tmp_path / "model", steps=1).run()
    for number in range(3):
        write_mask(tmp_path / "frames" / f"frame_{number:04d}.png", np.eye(40) * 200)
    status, _, error = tauflow("predict", tmp_path / "model", tmp_path / "frames", "--out", tmp_path / "masks")
    assert status == 1 and "three pictures or one" in error


def test_a_run_resumes_at_its_own_spacing_after_the_rules_have_changed(dataset, tmp_path, disturb, monkeypatch):
    disturb(2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        BundleTraining(dataset, tmp_path / "model", steps=4).run()
    monkeypatch.setattr(planning, "choose_spacing", lambda *_: [2.0, 2.0])
    assert BundleTraining(dataset, tmp_path / "model", steps=4).run()["steps"] == 4
    assert read_spec(tmp_path / "model").preparation.spacing == [1.0, 1.0]


def test_a_run_resumes_with_its_own_flips_after_the_rules_have_changed(dataset, tmp_path, disturb, monkeypatch):
    disturb(2, interrupt)
    monkeypatch.setattr(planning, "choose_flips", lambda *_: [0])
    with pytest.raises(KeyboardInterrupt):
        BundleTraining(dataset, tmp_path / "model", steps=4).run()
    monkeypatch.setattr(planning, "choose_flips", lambda *_: [0, 1])
    record = BundleTraining(dataset, tmp_path / "model", steps=4).run()
    assert record["augmentation"]["flips"] == read_spec(tmp_path / "model").tiling.flips == [0]
