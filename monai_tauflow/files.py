"""Writing files so that nothing is half-written, and nothing is replaced unasked."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai_tauflow.errors import UserError


def is_occupied(path: Path) -> bool:
    """Whether `path` is a file, or a folder with something in it."""
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def refuse_to_overwrite(path: Path, overwrite: bool) -> None:
    if is_occupied(path) and not overwrite:
        raise UserError(f"{path} already exists. Choose another place, or pass --overwrite.")


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yields a scratch path of the same name. The file or folder made there becomes `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=path.parent))
    try:
        made = scratch / path.name
        yield made
        if made.is_dir() and path.is_dir():
            path.replace(scratch / f"{path.name}.old")
        made.replace(path)
    finally:
        shutil.rmtree(scratch)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct or restore the file.") from error


def write_json(path: Path, content: Any) -> None:
    with whole_or_nothing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
