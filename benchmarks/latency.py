"""The networks' latency against nnU-Net's 2D network and UNet++: one thread, one 224² image, interleaved.

Each runs in ONNX Runtime unless its row says PyTorch. The weights are random, which changes no timing.
A further peer is an ONNX file whose one input takes (1, 3, 224, 224). The others' graphs take any size, and work out
their shapes in each call, so TauFlow has a second row with its size fixed like that peer's.

Usage: python benchmarks/latency.py [--peer NAME=FILE.onnx ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed
from peer_networks import count_parameters, nnunet, unet_plus_plus
from torch import nn

from monai_tauflow.bundle import build_network
from monai_tauflow.bundle.graph import trace
from monai_tauflow.bundle.shipped import SHIPPED
from monai_tauflow.bundle.spec import Adaptation
from monai_tauflow.export.onnx import tile_graph
from monai_tauflow.inferers.adaptation import fit
from monai_tauflow.inferers.onnx_engine import open_session
from monai_tauflow.networks import SMN, TauFlow, for_inference
from monai_tauflow.training.run import keep_freed_memory

SHAPE = (3, 224, 224)
PEER = "nnU-Net 2D"


def nnunet_2d() -> nn.Module:
    return nnunet(SHAPE[0], 2, SHAPE[1:]).eval()


def interleaved(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each call's seconds in each round. Every timed call follows an untimed one of its own, so caches favour none."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            began = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - began)
    return seconds


def print_ratios(seconds: Mapping[str, list[float]], peers: Sequence[str]) -> None:
    print("Times faster than each peer: the median of the rounds, and its quartiles.")
    print(f"{'':42}{'median ms':>10}", *(f"{peer:>24}" for peer in peers))
    for name, times in seconds.items():
        ratios = (np.percentile(np.divide(seconds[peer], times), [50, 25, 75]) for peer in peers)
        cells = (f"{middle:.3g} ({low:.3g} to {high:.3g})" for middle, low, high in ratios)
        print(f"{name:42}{1e3 * statistics.median(times):10.2f}", *(f"{cell:>24}" for cell in cells))


def one_pass(graph: Path | bytes) -> Callable[[], object]:
    session = open_session(graph, threads=1)
    feed = {session.get_inputs()[0].name: np.random.default_rng(0).standard_normal((1, *SHAPE), np.float32)}
    return lambda: session.run(None, feed)


def adapting(settings: Adaptation) -> Callable[[], object]:
    """SMN's graphs as the predictor runs them on an unusual case: the gate, the fit, and the fitted network."""
    spec = replace(SHIPPED["smn_inria"], adaptation=settings, adapt=True)  # one of RGB pictures and two classes
    graphs = trace(spec, [build_network(spec).eval()])
    gate, fitter, adapted = (open_session(graphs[part], threads=1) for part in ("gate", "fit", "adapted"))
    feed = {"image": np.random.default_rng(0).standard_normal((1, *SHAPE), np.float32)}
    return lambda: (gate.run(None, feed), adapted.run(None, feed | {"state": fitter.run(None, feed)[0]}))


def in_pytorch() -> dict[str, Callable[[], object]]:
    torch.set_num_threads(1)
    keep_freed_memory()
    plain = torch.randn(1, *SHAPE)
    image = plain.to(memory_format=torch.channels_last)
    peer, smn = nnunet_2d().requires_grad_(False), for_inference(SMN(2, 3, 2), fold=False)
    return {
        f"{PEER}, PyTorch": lambda: peer(plain),
        "SMN fast, the same with 5 steps, PyTorch": lambda: fit(smn, image, Adaptation(variance=0.4, steps=5)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=FILE", help="another network, as ONNX")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    if not all("=" in peer for peer in arguments.peer):
        parser.error("Give each --peer as NAME=FILE.onnx.")
    given = {name: one_pass(Path(file)) for name, file in (peer.split("=", 1) for peer in arguments.peer)}
    networks = {
        PEER: nnunet_2d(),
        "UNet++": unet_plus_plus(SHAPE[0], 2).eval(),
        "TauFlow fast": for_inference(TauFlow(2, 3, 2)),
        "TauFlow fast, no sequence": for_inference(TauFlow(2, 3, 2, sequence=False)),
        "TauFlow paper": for_inference(TauFlow(2, 3, 2, "paper")),
        "SMN fast, not adapting": for_inference(SMN(2, 3, 2)),
    }
    calls = {}
    for name, network in networks.items():
        print(f"{name}: {count_parameters(network) / 1e6:.2f}M parameters")
        graph = tile_graph(network, SHAPE)
        calls[name] = one_pass(graph.SerializeToString())
        if name == "TauFlow fast":
            make_input_shape_fixed(graph.graph, "image", [1, *SHAPE])
            calls[f"{name}, at a fixed size"] = one_pass(graph.SerializeToString())
    for steps in 0, 3, 5:
        calls[f"SMN fast, statistics and {steps} steps"] = adapting(Adaptation(variance=0.4, steps=steps))
    print_ratios(interleaved(calls | given | in_pytorch(), arguments.rounds), [PEER, "UNet++", *given])


if __name__ == "__main__":
    main()
