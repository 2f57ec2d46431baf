"""From image files to a folder of masks. Threads read and write while the network runs; no process is started."""

import logging
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from monai_tauflow.bundle.spec import ModelSpec
from monai_tauflow.data.images import find_cases, read_image, write_mask
from monai_tauflow.data.messages import some
from monai_tauflow.data.preparation import Placement, prepare, restore
from monai_tauflow.errors import UserError
from monai_tauflow.inferers.predictor import Predictor

log = logging.getLogger(__name__)

CASES_AHEAD = 2
Job = tuple[list[Path], Path]
Placed = tuple[np.ndarray, Placement]


def predict_files(
    predictor: Predictor, inputs: Sequence[str | Path], out: str | Path, overwrite: bool = False
) -> dict[str, Path]:
    """Writes `out/<case>.png` for each image in `inputs`, which are files or folders, and returns each case's file.

    A bad image costs only its own mask: the rest are written, and then a UserError names it.
    """
    spec = predictor.spec

    def load(paths: list[Path]) -> Placed:
        return prepare(read_image(paths, len(spec.channels)), spec.preparation)

    def infer(case: Placed) -> Placed:
        return predictor.infer(case[0]), case[1]

    def save(case: Placed, target: Path) -> None:
        write_mask(target, restore(*case, spec.labels))

    return run_jobs(plan_jobs(spec, inputs, Path(out), overwrite), load, infer, save)


def require_pictures(spec: ModelSpec) -> None:
    if len(spec.tiling.patch) != 2:
        raise UserError("The model is 3D, and this release reads 2D pictures only. Give `Predictor.predict` an array.")


def plan_jobs(spec: ModelSpec, inputs: Sequence[str | Path], out: Path, overwrite: bool) -> dict[str, Job]:
    """Each case's image files and mask file, once it is clear that the masks may and can be written."""
    require_pictures(spec)
    cases = find_cases([Path(given) for given in inputs], len(spec.channels))
    if not cases:
        raise UserError("There is nothing to predict. Give at least one image or folder.")
    if [name[:1].lower() for name in spec.channels] == ["r", "g", "b"] and (
        joined := [str(paths[0]) for paths in cases.values() if len(paths) > 1]
    ):
        raise UserError(
            f"{some(joined)} and the next two files may be three pictures or one picture's colours. "
            "Number pictures from _0001, or merge colours into one file."
        )
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give a folder for the masks.")
    jobs = {case: (paths, out / f"{case}.png") for case, paths in cases.items()}
    taken = [target for _, target in jobs.values() if target.exists()]
    sources = {_identity(path) for paths in cases.values() for path in paths}
    if kept := [str(target) for target in taken if target.is_dir() or _identity(target) in sources]:
        raise UserError(
            f"A mask would replace an input or a folder: {some(kept)}. Choose another folder for the masks."
        )
    if taken and not overwrite:
        raise UserError(
            f"{out} already holds {some([t.name for t in taken])}. Choose another place, or pass --overwrite."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UserError(f"{out} cannot be written to: {error.strerror}. Choose another folder.") from error
    return jobs


def run_jobs(
    jobs: dict[str, Job],
    load: Callable[[list[Path]], Any],
    infer: Callable[[Any], Any],
    save: Callable[[Any, Path], None],
) -> dict[str, Path]:
    """Takes each case through `load` and `save` on threads, and through `infer` on this one, a few at a time."""
    failures: list[str] = []
    waiting = deque(jobs.values())
    loading: deque[tuple[Job, Future]] = deque()
    saving: deque[tuple[Job, Future]] = deque()

    def fail(job: Job, error: Exception) -> None:
        cause = str(error) or "There is not enough memory for it."
        failures.append(cause if any(str(path) in cause for path in job[0]) else f"{job[0][0]}: {cause}")

    with ThreadPoolExecutor(CASES_AHEAD) as pool, tqdm(total=len(jobs), unit="image", disable=None) as bar:
        while waiting or loading:
            while waiting and len(loading) <= CASES_AHEAD:
                job = waiting.popleft()
                loading.append((job, pool.submit(load, job[0])))
            job, loaded = loading.popleft()
            try:
                saving.append((job, pool.submit(save, infer(loaded.result()), job[1])))
            except (UserError, OSError, MemoryError) as error:
                fail(job, error)
            while len(saving) > (CASES_AHEAD if loading else 0):
                job, saved = saving.popleft()
                try:
                    saved.result()
                except (UserError, OSError, MemoryError) as error:
                    fail(job, error)
            bar.update()

    if failures:
        raise UserError("\n".join([f"{len(failures)} of {len(jobs)} images got no mask:", *failures]))
    masks = {case: target for case, (_, target) in jobs.items()}
    log.info("Wrote %d mask(s) to %s", len(masks), next(iter(masks.values())).parent)
    return masks


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of a file, be it a link or another spelling."""
    status = path.stat()
    return status.st_dev, status.st_ino
