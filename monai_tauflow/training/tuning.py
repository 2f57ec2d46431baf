"""Choosing the adaptation's settings on validation cases, clean and shifted."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from monai_tauflow.bundle.spec import ADAPTATIONS, Adaptation
from monai_tauflow.data.labels import Labels
from monai_tauflow.inferers.adaptation import fit
from monai_tauflow.inferers.torch_engine import as_batch
from monai_tauflow.metrics import dice_by_class, mean_dice
from monai_tauflow.networks import for_inference
from monai_tauflow.networks.normalization import survey
from monai_tauflow.networks.segmenter import Segmenter
from monai_tauflow.training import planning
from monai_tauflow.training.batches import Case
from monai_tauflow.training.budget import Budget
from monai_tauflow.training.shifts import SHIFTS, shifted

MOST_HARM, LEAST_GAIN = 0.002, 0.001  # in mean Dice
MOST_CASES, STEPS_PER_CASE, TIME_SHARE = 100, 30, 0.1
STATISTICS = [Adaptation(excess=0.7), Adaptation(variance=0.2), ADAPTATIONS["statistics"]]
STEPS = replace(ADAPTATIONS["published"], steps=3)


class Tuning:
    """Surveys what is usual in the `training` cases, then scores each candidate on `cases`, clean and shifted.

    It takes at most a tenth of a run's minutes.
    """

    def __init__(
        self,
        training: Sequence[Case],
        cases: Sequence[Case],
        labels: Labels,
        patch: Sequence[int],
        budget: Budget,
        held_out: bool,
    ) -> None:
        self.kind = "validation" if held_out else "training"
        count = MOST_CASES if budget.steps is None else np.clip(budget.steps // STEPS_PER_CASE, 2, MOST_CASES)
        order = np.random.default_rng(0).permutation(len(cases))[:count]
        self.cases, self.labels = [window(cases[index], labels, patch) for index in order], labels
        self.surveyed = [window(case, labels, patch)[0] for case in planning.sample(training, 2 * int(count))]
        self.typical = float(np.median([size for _, mask in cases if (size := labels.marked(mask).sum())] or [1]))
        self.seconds = 60 * budget.minutes * TIME_SHARE if budget.steps is None else math.inf

    def estimate_seconds(self, network: Segmenter) -> float:
        """Before training, for the budget to reserve."""
        network = for_inference(network, fold=False)
        for _ in range(2):  # the first round sets up kernels
            began = time.monotonic()
            self.score(network, *self.cases[0])
        rounds = (1 + len(SHIFTS)) * len(self.cases) + len(self.surveyed) / len(STATISTICS)
        self.seconds = min(self.seconds, 1.3 * (time.monotonic() - began) * rounds)
        return self.seconds

    def choose(self, network: Segmenter, say: Callable[[str], object]) -> Adaptation:
        """Returns the best settings, and passes what was found to `say`, line by line."""
        began, device = time.monotonic(), next(network.parameters()).device
        deadline, rng = began + self.seconds, np.random.default_rng(0)
        in_time = takewhile(lambda _: time.monotonic() < began + self.seconds / 4, rng.permutation(len(self.surveyed)))
        survey(network, (as_batch(self.surveyed[index][None], device) for index in in_time))
        network, began, rows = for_inference(network, fold=False), time.monotonic(), []
        for image, mask in self.cases:
            views = [image, *(shifted(image, shift, rng) for shift in SHIFTS)]
            rows.append([self.score(network, view, mask) for view in views])
            if began + (time.monotonic() - began) * (1 + 1 / len(rows)) > deadline:
                break
        if len(rows) < 2:
            say(f"One {self.kind} case (no data or time for more) cannot judge adaptation. It is switched off.")
            return Adaptation()
        marked = sum(self.labels.marked(mask).any() for _, mask in self.cases[: len(rows)])
        options, scores = candidates(network), np.array(rows) * len(rows) / max(1, marked)  # blanks must not dilute
        chosen, gains = options[best(scores)], 100 * (scores - scores[..., :1]).mean(0)
        say(f"Adaptation's gain in Dice points on {len(rows)} {self.kind} cases (clean, mean shifted, worst):")
        for option, gain in zip(options[1:], gains.T[1:], strict=True):
            mark = " (chosen)" if option == chosen else ""
            say(f"  {gain[0]:+6.2f} {gain[1:].mean():+6.2f} {gain.min():+6.2f}  {option}{mark}")
        if not any(chosen.shares):
            say("Using a case's own statistics showed no clear and harmless gain, so it is switched off.")
        if network.memory is not None and not chosen.steps:
            say("Adapting M added nothing measurable, so it is switched off.")
        return chosen

    def score(self, network: Segmenter, image: np.ndarray, mask: np.ndarray) -> list[float]:
        """Each candidate's Dice. On a blank mask, it is that of a typical structure found beside the false pixels."""
        batch = as_batch(image[None], next(network.parameters()).device)
        logits = (fit(network, batch, option).logits[0].cpu().numpy() for option in candidates(network))
        found = [self.labels.decode(each) for each in logits]
        if self.labels.marked(mask).any():
            return [mean_dice([dice_by_class(each, mask, self.labels)]) for each in found]
        return [2 * self.typical / (2 * self.typical + np.count_nonzero(each[mask == 0])) for each in found]


def candidates(network: Segmenter) -> list[Adaptation]:
    """From the plainest to the costliest."""
    with_steps = [] if network.memory is None else [STEPS, replace(STEPS, excess=STATISTICS[0].excess)]
    return [Adaptation(), *STATISTICS, *with_steps]


def best(scores: np.ndarray) -> int:
    """Takes Dice by (case, condition, candidate), the first candidate being no adaptation.

    A candidate displaces a plainer one if it gains more than its standard error, and does no harm: none at all on clean
    cases, and none beyond the standard error under any shift.
    """
    chosen, root = 0, math.sqrt(len(scores))
    for index in range(1, scores.shape[2]):
        changes = scores[..., index] - scores[..., 0]
        shifts = changes[:, 1:].mean(0) + changes[:, 1:].std(0, ddof=1) / root
        gains = (scores[..., index] - scores[..., chosen]).mean(1)
        harmless = min(changes[:, 0].mean(), *shifts) >= -MOST_HARM
        if harmless and gains.mean() > max(LEAST_GAIN, gains.std(ddof=1) / root):
            chosen = index
    return chosen


def window(case: Case, labels: Labels, patch: Sequence[int]) -> Case:
    """At most a patch of the case, around the middle of what is marked in it."""
    image, mask = case
    marked = np.argwhere(labels.marked(mask))
    middle = marked[len(marked) // 2] if len(marked) else np.array(mask.shape) // 2
    starts = np.clip(middle - np.array(patch) // 2, 0, np.maximum(np.subtract(mask.shape, patch), 0))
    box = tuple(map(slice, starts, starts + patch))
    return np.ascontiguousarray(image[:, *box]), mask[box]
