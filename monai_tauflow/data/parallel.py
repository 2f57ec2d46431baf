"""Work on many files at once, with every file's problem reported together."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from monai_tauflow.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(
    work: Callable[[Item], Result], items: Mapping[str, Item], title: str, problems: Sequence[str] = ()
) -> dict[str, Result]:
    """Runs `work` in threads. Its UserErrors, after the `problems` already known, are raised as one, a line each."""
    results, lines = {}, list(problems)
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        futures = {name: pool.submit(work, item) for name, item in items.items()}
        for name, future in tqdm(futures.items(), desc=title, unit="case", leave=False, disable=None):
            try:
                results[name] = future.result()
            except UserError as error:
                lines.append(str(error))
    finally:
        pool.shutdown(cancel_futures=True)
    if lines:
        raise UserError(lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems:", *lines]))
    return results
