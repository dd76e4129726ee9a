"""Turn the NIfTI files of a Decathlon or nnU-Net task into the arrays that nnU-Net trains on."""

import argparse
from typing import Any

from ingest import tools
from jobs.flags.output import add_output_arguments
from jobs.flags.values import at_least

USAGE = "DATA --output FOLDER"
EXAMPLE = "ingest prepare data/Task04_Hippocampus --output data/04_3d_tf2 --dim 3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_output_arguments(parser, "FOLDER", "a new folder, or one whose preparation is to go on")
    add("--dim", type=int, choices=(2, 3), default=3, help="for slices or volumes (default: 3)")
    add(
        "--mode",
        choices=("train", "val", "test"),
        default="train",
        help="val (the training images) and test go into subfolders, with no labels or padding "
        "(default: train)",
    )
    add(
        "--patch-size",
        type=at_least(1),
        nargs="+",
        metavar="SIDE",
        help="of what training sees (default: nnU-Net's for the task, or from the median volume)",
    )
    add("--nan-to-zero", action="store_true", help="take NaN and infinite voxels as 0")
    add(
        "--affine",
        choices=tools.NIFTI_AFFINES,
        help="which counts where a header's two affines disagree (default: refuse the file)",
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    names = "dim", "mode", "patch_size", "nan_to_zero", "affine", "overwrite"
    return tools.prepare(options.data, options.output, **{n: getattr(options, n) for n in names})


def describe(result: dict[str, Any]) -> str:
    kept = result["cases"] - result["written"]
    patch = "×".join(map(str, result["patch_size"]))
    return f"{result['cases']} cases in {result['output']}, for patches of {patch}" + (
        f"; {kept} were there already" if kept else ""
    )
