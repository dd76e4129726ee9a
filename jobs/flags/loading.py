"""The flags that choose a recipe, and the workers that run it."""

import argparse
from collections.abc import Collection
from typing import Any

import ingest
from ingest import tools
from ingest.extend import Volume
from jobs.flags.data import add_data_arguments
from jobs.flags.values import at_least, count_or_range

RECIPES: dict[str, tuple[int | None, list[str]]] = {
    "imagenet": (224, ["size"]),
    "simclr": (224, ["size"]),
    "ade20k": (512, ["base_size", "final_size"]),
    "spade": (256, ["image_shape"]),
    "nnunet": (None, []),
    "detection": (None, ["size"]),
    "video": (224, ["size"]),
    "text_to_image": (512, []),
}
"""Each recipe's usual size, and the options that `--size` sets."""
WEIGHTS_HELP = "a .safetensors file, a state dict, or none for untrained (default: published ones)"
DEVICES = "auto", "cpu", "cuda"
ANY_RECIPE = f"{', '.join(RECIPES)}, or your own as FILE.py:NAME or MODULE:NAME"


def make_recipe(
    name: str, size: int | None, source: ingest.Source | None = None, **options: Any
) -> ingest.Recipe:
    if name not in RECIPES:
        return tools.import_recipe(name)
    if name == "nnunet" and size and source and isinstance(lead := source.schema.lead, Volume):
        options["patch_size"] = [size] * len(lead.patch)
    recipe: ingest.Recipe = getattr(ingest.recipes, name)(
        **dict.fromkeys(RECIPES[name][1], size), **options
    )
    return recipe


def usual_size(recipe: str) -> int | None:
    return RECIPES.get(recipe, (None,))[0]


def size_from(options: argparse.Namespace) -> int | None:
    return options.size or usual_size(options.recipe)


def any_recipe(text: str) -> str:
    if text not in RECIPES and ":" not in text:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {', '.join(RECIPES)}, or FILE.py:NAME)"
        )
    return text


def add_recipe_arguments(
    parser: argparse.ArgumentParser, recipes: Collection[str] | None, *, batch_size: int
) -> None:
    """Adds the flags of a recipe. With `recipes=None`, they also take the user's own."""
    add = parser.add_argument_group("the batches").add_argument
    sizes = (f"{usual_size(name)} for {name}" for name in recipes or RECIPES if usual_size(name))
    add(
        "--recipe",
        type=any_recipe,
        choices=recipes,
        default="imagenet",
        help=f"the augmentations{'' if recipes else f': {ANY_RECIPE}'} (default: imagenet)",
    )
    add(
        "--size",
        type=at_least(1),
        help=f"the images' side (default: a pretrained model's, or else {', '.join(sizes)})",
    )
    add(
        "--batch-size",
        type=at_least(1),
        metavar="N",
        help=f"the samples in each trainer's batch (default: {batch_size}, or 2 volumes)",
    )
    parser.set_defaults(usual_batch_size=batch_size)
    add("--seed", type=int, default=0, help="fixes the order and the augmentations (default: 0)")
    add_data_arguments(parser)


def batch_size_from(options: argparse.Namespace) -> int:
    return int(
        options.batch_size or (2 if options.recipe == "nnunet" else options.usual_batch_size)
    )


def add_loader_arguments(
    parser: argparse.ArgumentParser, recipes: Collection[str], *, batch_size: int
) -> None:
    add_recipe_arguments(parser, recipes, batch_size=batch_size)
    add = parser.add_argument_group("decoding").add_argument
    add(
        "--max-errors",
        type=at_least(0),
        default=0,
        metavar="N",
        help="the bad samples that each trainer may skip (default: 0)",
    )
    add(
        "--decode-workers",
        type=lambda text: 0 if text == "0" else count_or_range(text),
        metavar="N|MIN:MAX",
        help="the workers that read and decode for each trainer; with 0, the trainer does that "
        "itself (default: as many as fit)",
    )
    for flag, choices, text in (
        ("--backend", ingest.Pool.BACKENDS, "the library that decodes and augments"),
        ("--device", DEVICES, "whether CPUs or GPUs do that"),
        ("--placement", ("auto", "cluster", "trainer"), "on Ray's workers, or on a trainer's GPU"),
    ):
        add(flag, choices=choices, default="auto", help=f"{text} (default: auto)")
    add(
        "--gpus-per-worker",
        type=float,
        metavar="SHARE",
        help="the share of a GPU that each worker reserves (default: at most 0.5)",
    )


def add_predictor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=DEVICES,
        default="auto",
        help="where the model runs; pass cuda if a cluster's GPUs scale from zero (default: auto)",
    )
    parser.add_argument(
        "--workers",
        type=at_least(1),
        metavar="N",
        help="each decodes images and runs the model (default: one for each GPU, or else core)",
    )


def add_buckets_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--buckets",
        type=at_least(64),
        metavar="SIDE",
        help="sort by aspect ratio into shapes of about SIDE² pixels (default: only for the recipe "
        "text_to_image, at its size)",
    )


def buckets_from(options: argparse.Namespace, size: int | None) -> list[tuple[int, int]] | None:
    side = options.buckets or (options.recipe == "text_to_image" and size)
    return ingest.buckets(side) if side else None


def add_trainers_argument(parser: argparse.ArgumentParser, **options: Any) -> None:
    """Adds `--trainers`, and its released name `--workers`, which the help leaves out."""
    parser.add_argument("--trainers", **options)
    options.update(dest="trainers", help=argparse.SUPPRESS)
    parser.add_argument("--workers", **options)


def pool_from(options: argparse.Namespace) -> ingest.Pool:
    return ingest.Pool(
        options.backend,
        device=options.device,
        placement=options.placement,
        workers=options.decode_workers,
        gpus_per_worker=options.gpus_per_worker,
    )
