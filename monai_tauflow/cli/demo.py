import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder for all that it makes")
    parser.add_argument("--steps", metavar="N", type=int, help="train for a number of steps, in place of 45 seconds")


def run(arguments: argparse.Namespace) -> None:
    from monai_tauflow.demo import demo

    demo(arguments.out, arguments.steps)
