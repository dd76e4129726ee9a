"""The flags that say where a command writes."""

import argparse

from ingest.tools import Output


def add_output_arguments(parser: argparse.ArgumentParser, kind: str, text: str) -> None:
    """Adds `--output`, which must be given, with the flag or as a second word."""
    parser.add_argument("--output", metavar=kind, help=f"{text}; or give it after DATA")
    # With nargs="?", argparse would not find it after a flag.
    parser.add_argument("second_word", help=argparse.SUPPRESS).required = False
    add_overwrite_argument(parser)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files that ingest did not write, or wrote with other settings",
    )


def output_from(options: argparse.Namespace, location: str | None = None) -> Output:
    """Returns the command's output, or `location`.

    Not even --overwrite lets it lie within the data.
    """
    chosen = {name: getattr(options, name, None) for name in ("root", "label_maps")}
    return Output.apart_from(location or options.output, options.data, options.overwrite, **chosen)
