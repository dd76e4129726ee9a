"""Parses the command line, prints the result and chooses the exit status."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NoReturn

import ingest
from ingest.storage.locations import Discreet, is_uri
from ingest.terminal import printable_lines
from jobs import bench, check, features, pack, predict, prepare, preview, train

_COMMANDS = {
    command.__name__.removeprefix("jobs."): command
    for command in (train, predict, bench, check, preview, pack, prepare, features)
}
_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    command = _COMMANDS[options.command]
    for name, value in vars(options).items():
        if isinstance(value, str) and is_uri(value):
            setattr(options, name, Discreet(value))
    log = logging.getLogger("ingest")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with _stdout_to_stderr():
            result = command.run(options)
    except ingest.IngestError as error:
        print(f"ingest {options.command}: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": str(error)}))
        return _WRONG_USAGE if isinstance(error, ingest.ConfigError) else _FAILED
    except KeyboardInterrupt:
        print(f"ingest {options.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    print(json.dumps(result) if options.json else printable_lines(command.describe(result)))
    return _FAILED if result.get("bad") or result.get("leaked") else 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message repeats arguments, which a shell may have filled with files' names."""
        super().error(printable_lines(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ingest", description=ingest.__doc__)
    parser.add_argument("--version", action="version", version=f"ingest {version('ray-ingest')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"example: {command.EXAMPLE}",
            allow_abbrev=False,  # an abbreviation would break when a flag is added
        )
        subparser.add_argument("data", help="the dataset's location")
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, since Ray's native code and child processes print too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
