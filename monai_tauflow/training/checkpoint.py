"""The file from which an unfinished bundle's training resumes."""

from pathlib import Path
from typing import Any

import torch

from monai_tauflow.bundle.spec import ModelSpec, parse_spec
from monai_tauflow.bundle.weights import read_tensors
from monai_tauflow.errors import UserError
from monai_tauflow.files import whole_or_nothing
from monai_tauflow.training.run import Run


class Checkpoint:
    """One run's state in a bundle folder. `settings` tells this run from any other, and is in JSON's types."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = folder / "models" / "unfinished.pt", settings

    def read(self, overwrite: bool) -> dict[str, Any] | None:
        """The stored state, if there is one. That of a run with other settings is refused, or else passed over."""
        if not self.path.is_file():
            return None
        state = read_tensors(self.path)
        changed = [key for key, value in self.settings.items() if state["settings"].get(key) != value]
        if changed and not overwrite:
            raise UserError(
                f"{self.path} is from an unfinished run with other {', '.join(changed)}. "
                "Repeat that run's command to resume it, or pass --overwrite to start again."
            )
        return None if changed else state

    def save(self, spec: ModelSpec, run: Run) -> None:
        state = {
            "settings": self.settings,
            "spec": spec.to_json(),
            "network": run.learner.network.state_dict(),
            "optimizer": run.learner.optimizer.state_dict(),
            "run": run.state_dict(),
        }
        with whole_or_nothing(self.path) as scratch:
            torch.save(state, scratch)

    def restore(self, state: dict[str, Any], spec: ModelSpec, run: Run) -> None:
        if parse_spec(state["spec"], self.path) != spec:
            raise UserError(f"The data set has changed since {self.path} was written. Delete that file to start again.")
        run.learner.network.load_state_dict(state["network"])
        run.learner.optimizer.load_state_dict(state["optimizer"])
        run.load_state_dict(state["run"])
