"""Seeded divisions of cases that never split a group, such as the slices of one patient."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

FOLDS = 5
SEED = 12345  # nnU-Net's, so that cases without groups fall into the same folds as there


def _shuffled(groups: Mapping[str, str]) -> list[tuple[str, int]]:
    """Each group with its number of cases, in a seeded order."""
    sizes = sorted(Counter(groups.values()).items())
    return [sizes[index] for index in np.random.RandomState(SEED).permutation(len(sizes))]


def _divide(groups: Mapping[str, str], held: set[str]) -> dict[str, list[str]]:
    cases = sorted(groups)
    return {"train": [c for c in cases if groups[c] not in held], "val": [c for c in cases if groups[c] in held]}


def make_folds(groups: Mapping[str, str]) -> list[dict[str, list[str]]]:
    """Five folds of about equal size, as in `splits_final.json`. Fewer groups give a fold each, and one gives none."""
    order = _shuffled(groups)
    count = min(FOLDS, len(order))
    if count < 2:
        return []
    if len(order) == len(groups):
        parts = np.array_split(np.arange(len(order)), count)
        return [_divide(groups, {order[index][0] for index in part}) for part in parts]
    held: list[set[str]] = [set() for _ in range(count)]
    totals = [0] * count
    for group, size in sorted(order, key=lambda entry: -entry[1]):
        smallest = totals.index(min(totals))
        held[smallest].add(group)
        totals[smallest] += size
    return [_divide(groups, part) for part in held]


def hold_out(groups: Mapping[str, str], share: float) -> dict[str, list[str]]:
    """Holds out whole groups, at least one of the two or more, with as near `share` of the cases as they allow."""
    order = _shuffled(groups)
    target = share * len(groups)
    limit = min(len(groups) - 1, max(2 * target, min(size for _, size in order)))
    last: dict[int, tuple[str, int]] = {}  # each total that groups can add up to, and the group that first reached it
    for group, size in order:
        for total in [0, *last]:
            if total + size <= limit:
                last.setdefault(total + size, (group, size))
        if round(target) in last:
            break
    held, total = set(), min(last, key=lambda total: abs(total - target))
    while total:
        group, size = last[total]
        held.add(group)
        total -= size
    return _divide(groups, held)
