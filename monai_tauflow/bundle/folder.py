"""Writing and reading a bundle folder. Reading takes the metadata and the weights, and never evaluates a config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_tauflow.bundle.configs import METADATA, bundle_texts
from monai_tauflow.bundle.spec import SPEC_KEY, ModelSpec, parse_spec
from monai_tauflow.bundle.text import unescape
from monai_tauflow.bundle.weights import build_network, read_tensors, with_weights
from monai_tauflow.errors import UserError
from monai_tauflow.files import read_json, whole_or_nothing

if TYPE_CHECKING:
    from torch import nn


def save_bundle(
    folder: Path, spec: ModelSpec, weights: Sequence[Mapping[str, Any]], training: dict[str, Any] | None = None
) -> None:
    """Writes a bundle's files into `folder`, each whole or not at all, and leaves other files there alone.

    Args:
        weights: an unfolded state dict for each of `spec.folds`.
        training: a record of the run, in JSON's types.
    """
    import torch

    texts = bundle_texts(folder.resolve().name, spec, training)
    files = dict(zip(weight_files(folder, spec), weights, strict=True))
    if not _describes(folder, spec):  # If this is cut short, another model's metadata must not run these weights.
        (folder / METADATA).unlink(missing_ok=True)
    for path, state in files.items():
        with whole_or_nothing(path) as scratch:
            torch.save({key: tensor.detach().cpu().contiguous() for key, tensor in state.items()}, scratch)
    write_texts(folder, texts)


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    for name in sorted(texts, key=lambda name: name == METADATA):
        with whole_or_nothing(folder / name) as scratch:
            scratch.write_text(texts[name], encoding="utf-8", errors="backslashreplace", newline="\n")


def is_bundle(folder: Path) -> bool:
    return (folder / METADATA).is_file()


def read_spec(folder: Path) -> ModelSpec:
    if not is_bundle(folder):
        raise UserError(f"{folder} is not a bundle: it has no {METADATA}. Give the folder that training wrote.")
    metadata = read_json(folder / METADATA)
    if not isinstance(metadata, dict) or SPEC_KEY not in metadata:
        raise UserError(f'{folder / METADATA} has no "{SPEC_KEY}" entry. Give a bundle that `tauflow train` wrote.')
    return parse_spec(unescape(metadata[SPEC_KEY]), folder / METADATA)


def weight_files(folder: Path, spec: ModelSpec) -> list[Path]:
    """One file a fold: `models/model.pt`, then `model_1.pt` and so on."""
    return [folder / "models" / (f"model_{index}.pt" if index else "model.pt") for index in range(len(spec.folds))]


def has_weights(folder: Path) -> bool:
    """Whether `folder` holds a trained model, as opposed to an untrained bundle or none."""
    return is_bundle(folder) and (folder / "models" / "model.pt").is_file()


def load_bundle(folder: Path, network: "nn.Module | None" = None) -> tuple[ModelSpec, list["nn.Module"]]:
    """The spec and each fold's trained network: copies of `network`, or of the one that the spec names."""
    spec = read_spec(folder)
    if not has_weights(folder):
        raise UserError(
            f"{folder} has no weights yet. Train a model with `tauflow train DATASET --out MODEL`, "
            "or run this bundle's configs/train.json."
        )
    files = weight_files(folder, spec)
    if missing := [str(path) for path in files if not path.is_file()]:
        raise UserError(f"The bundle lacks {', '.join(missing)}. Copy the whole folder again.")
    network = build_network(spec) if network is None else network
    return spec, [with_weights(network, read_tensors(path), path) for path in files]


def _describes(folder: Path, spec: ModelSpec) -> bool:
    try:
        return read_spec(folder) == spec
    except UserError:
        return False
