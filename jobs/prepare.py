"""Turn the NIfTI files of a Decathlon or nnU-Net task into the arrays that nnU-Net trains on."""

import argparse
from typing import Any

from ingest import tools
from jobs.flags import add_overwrite_argument, at_least

EXAMPLE = "ingest prepare data/Task04_Hippocampus data/04_3d_tf2 --dim 3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a new folder, or one whose preparation is to go on")
    parser.add_argument("--dim", type=int, choices=(2, 3), default=3, help="default: 3")
    parser.add_argument(
        "--mode",
        choices=("train", "val", "test"),
        default="train",
        help="val (the training images) and test go into subfolders, with no labels or padding",
    )
    parser.add_argument(
        "--patch-size", type=at_least(1), nargs="+", metavar="SIDE", help="default: the task's"
    )
    parser.add_argument(
        "--nan-to-zero", action="store_true", help="instead of refusing NaN and infinite voxels"
    )
    parser.add_argument(
        "--affine", choices=tools.NIFTI_AFFINES, help="which counts where a header's two disagree"
    )
    add_overwrite_argument(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    names = "dim", "mode", "patch_size", "nan_to_zero", "affine", "overwrite"
    return tools.prepare(options.data, options.output, **{n: getattr(options, n) for n in names})


def describe(result: dict[str, Any]) -> str:
    kept = result["cases"] - result["written"]
    patch = "×".join(map(str, result["patch_size"]))
    return f"{result['cases']} cases in {result['output']}, for patches of {patch}" + (
        f"; {kept} were there already" if kept else ""
    )
