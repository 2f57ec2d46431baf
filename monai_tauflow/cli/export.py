"""`tauflow export`."""

import argparse
from pathlib import Path

from monai_tauflow.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a bundle's folder or name, or an nnU-Net results folder")
    parser.add_argument("--format", choices=("onnx", "bundle"), required=True, help="bundle converts nnU-Net's results")
    parser.add_argument("--data", metavar="DATASET", help="prove the export on its images (default: generated ones)")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the .onnx file, or a bundle's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace what is already there")


def run(arguments: argparse.Namespace) -> None:
    if arguments.format == "bundle" and arguments.data is not None:
        raise UserError("A bundle takes the weights unchanged, so --data has nothing to prove. Leave it out.")
    from monai_tauflow.export import export_bundle, export_onnx

    if arguments.format == "bundle":
        export_bundle(arguments.model, arguments.out, arguments.overwrite)
    else:
        export_onnx(arguments.model, arguments.out, arguments.data, arguments.overwrite)
