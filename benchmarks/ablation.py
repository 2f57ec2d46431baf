"""The TauFlow paper's ablations (Table 7-A, parts of Tables 7 and 8), and other cells, over five folds at equal steps.

    python benchmarks/ablation.py run DATASET RESULTS --steps 2000 --jobs 10 --variants components sweep
    python benchmarks/ablation.py report RESULTS

Each variant and fold leaves one JSON file in RESULTS. The same command passes over those, and resumes the others.
ablation_trial.py defines what is measured.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from monai_tauflow.files import read_json, write_json
from monai_tauflow.metrics import paired_test

FULL = {"sequence": True, "cell": True, "attention": True, "groups": 5, "stdp": True}
COMPONENTS: dict[str, dict[str, Any]] = {
    "baseline": {"sequence": False},
    "convltc": FULL | {"attention": False, "groups": 1, "stdp": False},
    "attention": FULL | {"groups": 1, "stdp": False},
    "grouping": FULL | {"stdp": False},
    "stdp": FULL,
}
SIZES = {f"groups{count}": FULL | {"groups": count} for count in (3, 7, 13)}
SIZES |= {f"width{width}": FULL | {"width": width} for width in (16, 64)}  # for `paper` alone
UNREGULARISED = {f"{name}-no-stdp": switches | {"stdp": False} for name, switches in SIZES.items()}
CELLS = {f"hidden{count}": FULL | {"hidden": count} for count in (16, 64)}  # `fast` has 32, and `paper` 64
CELLS |= {f"steps{count}": FULL | {"steps": count} for count in (1, 4)}  # one step leaves STDP nothing to compare
SWEEP = SIZES | UNREGULARISED | CELLS
VARIANTS = COMPONENTS | SWEEP
TABLES = {"components": COMPONENTS, "table8": SIZES, "table7": UNREGULARISED, "cells": CELLS, "sweep": SWEEP}
PROTOCOL = "preset", "steps", "seed", "validate_every", "network_args"

Task = tuple[str, int]


def result_file(results: Path, variant: str, fold: int) -> Path:
    return results / f"{variant}.{fold}.json"


def read_results(folder: Path, protocol: dict[str, Any] | None = None) -> list[dict[str, Any]]:
    results = {path: read_json(path) for path in sorted(folder.glob("*.[0-9].json"))}
    for path, result in results.items():
        if result["protocol"] != (protocol := protocol or result["protocol"]):
            raise SystemExit(f"{path} was run with {result['protocol']}, not {protocol}. Use a folder for each.")
    return list(results.values())


def work(tasks: Sequence[Task], taken: Any, arguments: argparse.Namespace, protocol: dict[str, Any]) -> None:
    """Takes the next task until none is left. A failure ends the process, whose GPU context may be broken by it."""
    while True:
        with taken.get_lock():
            if (index := taken.value) == len(tasks):
                return
            taken.value += 1
        variant, fold = tasks[index]
        multiprocessing.current_process().name = f"{variant}, fold {fold}"  # heads a traceback
        from ablation_trial import Trial

        file, switches = result_file(arguments.results, variant, fold), arguments.network_args | VARIANTS[variant]
        trial = Trial(arguments, (arguments.work or arguments.results / "work") / file.stem, fold, switches)
        result = trial.run()
        write_json(file, {"variant": variant, "fold": fold, "protocol": protocol, **result})
        trial.discard()
        seconds = ", ".join(f"{stage} {spent:.1f} s" for stage, spent in result["seconds"].items())
        print(f"{variant}, fold {fold}: held-out Dice {100 * result['held_out']['dice']:.2f}; {seconds}", flush=True)


def run(arguments: argparse.Namespace) -> None:
    deadline = time.monotonic() + arguments.stop_after
    protocol = {name: getattr(arguments, name) for name in PROTOCOL}
    read_results(arguments.results, protocol)
    variants = dict.fromkeys(variant for name in arguments.variants for variant in TABLES.get(name, [name]))
    if arguments.preset != "paper" and (wide := [name for name in variants if "width" in VARIANTS[name]]):
        print(f"Only the paper preset has a width. Left out: {' '.join(wide)}")
        variants = {name: None for name in variants if name not in wide}
    wanted = [(variant, fold) for variant in variants for fold in dict.fromkeys(arguments.folds)]
    tasks = [task for task in wanted if not result_file(arguments.results, *task).is_file()]
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", TQDM_DISABLE="1")
    context = multiprocessing.get_context("spawn")
    taken, workers = context.Value("i", 0), list[Any]()
    while (left := deadline - time.monotonic()) > 0:
        workers = [worker for worker in workers if worker.is_alive()]
        for _ in range(min(arguments.jobs - len(workers), len(tasks) - taken.value)):
            workers.append(context.Process(target=work, args=(tasks, taken, arguments, protocol), daemon=True))
            workers[-1].start()
        if not workers:
            break
        wait([worker.sentinel for worker in workers], min(left, 3600))
    for worker in workers:
        worker.terminate()  # it saves a checkpoint first
    for worker in workers:
        worker.join()
    if missing := [file.stem for task in tasks if not (file := result_file(arguments.results, *task)).is_file()]:
        raise SystemExit(f"{len(missing)} of {len(wanted)} runs failed or are unfinished: {' '.join(missing)}")


def spread(values: Sequence[float | None], factor: float = 1, digits: int = 2) -> str:
    """The mean and the sample's standard deviation."""
    if not (known := [factor * value for value in values if value is not None]):
        return "n/a"
    mean = f"{statistics.fmean(known):.{digits}f}"
    return f"{mean} ± {statistics.stdev(known):.{digits}f}" if len(known) > 1 else mean


def against(ours: dict[int, Any], baseline: dict[int, Any], part: str, metric: str, comparisons: int) -> str:
    """The mean difference over the folds that both have, with its corrected interval and p."""
    folds, factor = sorted(ours.keys() & baseline.keys()), 1 if metric == "hd95" else 100
    if ours is baseline or not folds:
        return ""
    scores = [[results[fold][part][metric] for fold in folds] for results in (ours, baseline)]
    test = paired_test(scores[0], scores[1], comparisons)
    difference = f"{factor * test['difference']:+.2f}"
    if test["p"] is None:
        return difference
    low, high = (factor * end for end in test["interval"])
    return f"{difference} ({low:+.2f} to {high:+.2f}), p = {test['p_adjusted']:.2g}"


def markdown(rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(arguments: argparse.Namespace) -> None:
    """The components and the sweep are two families of tests, each corrected for its own number of variants."""
    if not (results := read_results(arguments.results)):
        raise SystemExit(f"{arguments.results} holds no results.")
    found: dict[str, dict[int, Any]] = defaultdict(dict)
    for result in results:
        found[result["variant"]][result["fold"]] = result
    machines = sorted({f"{result['device']} in {result['precision']}" for result in results})
    print(f"{json.dumps(results[0]['protocol'])} on {', '.join(machines)}.")
    print("Mean ± deviation over folds, at 224² unless native. Δ is against the baseline, with its 95% interval.")
    baseline = found.get("baseline", {})
    for family in "components", "sweep":
        names = [name for name in TABLES[family] if name in found]
        count, scores, inside = len(set(names) - {"baseline"}), [], []
        for name in names:
            runs = list(found[name].values())
            test = {metric: [each["test"][metric] for each in runs] for metric in runs[0]["test"]}
            scores.append(
                {
                    "Variant": name,
                    "Folds": str(len(runs)),
                    "Test Dice %": spread(test["dice"], 100),
                    "Δ Dice": against(found[name], baseline, "test", "dice", count),
                    "IoU %": spread(test["iou"], 100),
                    "HD95 px": spread(test["hd95"]),
                    "Δ HD95": against(found[name], baseline, "test", "hd95", count),
                    "Native Dice %": spread(test["native_dice"], 100),
                    "Held-out Dice %": spread([each["held_out"]["dice"] for each in runs], 100),
                    "Δ held-out": against(found[name], baseline, "held_out", "dice", count),
                }
            )
            inside.append(
                {
                    "Variant": name,
                    "Parameters": f"{runs[0]['parameters']:,}",
                    "Feature conflict %": spread([each["conflict"] for each in runs], 100, 1),
                    "Groups in use": spread([each["groups_in_use"] for each in runs]),
                    "Variation of the masks %": spread([each["mask_variation"] for each in runs], 100, 1),
                }
            )
        if names:
            print(f"\n{family.capitalize()}: paired t-tests over folds, with Bonferroni's correction for {count}.\n")
            print(f"{markdown(scores)}\n\n{markdown(inside)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running, reporting = commands.add_parser("run"), commands.add_parser("report")
    running.add_argument("dataset", type=Path, help="a raw data set of pictures, with a test part")
    for command, action in (running, run), (reporting, report):
        command.add_argument("results", type=Path)
        command.set_defaults(action=action)
    running.add_argument("--steps", type=int, required=True)
    running.add_argument("--preset", choices=["fast", "paper"], default="fast")
    running.add_argument("--variants", nargs="+", choices=[*TABLES, *VARIANTS], default=["components"], help="in order")
    running.add_argument("--folds", nargs="+", type=int, choices=range(5), default=range(5))
    running.add_argument("--network-args", type=json.loads, default={}, help="JSON, for every variant")
    running.add_argument("--seed", type=int, default=0)
    running.add_argument("--validate-every", type=int, default=10, help="epochs between `paper`'s looks for its best")
    running.add_argument("--jobs", type=int, default=1, help="worker processes, of one thread each")
    running.add_argument("--device")
    running.add_argument("--stop-after", type=float, default=float("inf"), help="seconds; saving takes a few more")
    running.add_argument("--work", type=Path, help="for checkpoints (default: RESULTS/work)")
    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
