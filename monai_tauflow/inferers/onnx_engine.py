"""Running tiles in ONNX Runtime, with neither torch nor MONAI."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_tauflow.bundle.spec import SPEC_KEY, ModelSpec, parse_spec
from monai_tauflow.errors import UserError

if TYPE_CHECKING:
    import onnxruntime

MOST_THREADS = 8


def open_session(path: Path, threads: int | None = None) -> "onnxruntime.InferenceSession":
    """A session on the CPU. By default it takes the cores that this process may use, up to `MOST_THREADS`."""
    import onnxruntime

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or min(cores, MOST_THREADS)
    # Idle workers would otherwise spin on the cores that read and write the neighbouring cases.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions share no other base.
        raise UserError(f"{path} is not a model that ONNX Runtime can load. Export or copy it again.") from error


class OnnxEngine:
    """Runs a file written by `tauflow export`, whose description of the model is `spec`."""

    def __init__(self, path: Path) -> None:
        self.session = open_session(path)
        try:
            stored = json.loads(self.session.get_modelmeta().custom_metadata_map[SPEC_KEY])
        except (KeyError, ValueError) as error:
            raise UserError(f"{path} does not say how to prepare its images. Make it with `tauflow export`.") from error
        self.spec: ModelSpec = parse_spec(stored, path)

    def run(self, tiles: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        name = self.session.get_inputs()[0].name
        for batch in tiles:
            yield self.session.run(None, {name: batch})[0]
