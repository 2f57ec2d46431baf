"""Options from the environment: nnU-Net's commands take no options of a trainer's own."""

import os

from monai_tauflow.errors import UserError
from monai_tauflow.training.budget import Budget

MINUTES, STEPS = "TAUFLOW_MINUTES", "TAUFLOW_STEPS"
ADAPT = "TAUFLOW_ADAPT"


def read_adapt(default: bool) -> bool:
    value = os.environ.get(ADAPT)
    if value and value not in ("0", "1"):
        raise UserError(f"{ADAPT} is {value!r}. Set it to 0 or 1.")
    return value == "1" if value else default


def read_budget() -> Budget | None:
    """None if neither variable is set."""
    minutes, steps = os.environ.get(MINUTES), os.environ.get(STEPS)
    if minutes and steps:
        raise UserError(f"Both {MINUTES} and {STEPS} are set. Unset one of them.")
    try:
        return Budget(minutes=float(minutes)) if minutes else Budget(steps=int(steps)) if steps else None
    except ValueError:
        name, kind = (MINUTES, "number") if minutes else (STEPS, "whole number")
        raise UserError(f"{name} is {minutes or steps!r}. Set it to a {kind} above zero.") from None


def resumed_budget(minutes: float, steps: int | None) -> Budget:
    """An unfinished run keeps its length, to which its schedule is fitted."""
    budget, asked = Budget(minutes=minutes) if steps is None else Budget(steps=steps), read_budget()
    if asked is not None and str(asked) != str(budget):
        raise UserError(
            f"The unfinished run is one of {budget}, not {asked}. "
            f"Unset {MINUTES} and {STEPS} to resume it, or leave out --c to start again."
        )
    return budget
