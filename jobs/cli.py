"""Parses the command line, prints the result and chooses the exit status."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import ingest
from ingest.tools import RedactedUri, is_uri, printable_lines
from jobs import bench, check, features, pack, prepare, preview
from jobs.flags.advice import in_flags
from jobs.predict import command as predict
from jobs.train import command as train

_COMMANDS = {
    command.__name__.split(".")[1]: command
    for command in (train, predict, bench, check, preview, pack, prepare, features)
}
_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130
_STATUSES = (
    "The exit status is 0 when done, 1 for bad data or a failed run, 2 for wrong usage, "
    "and 130 after Ctrl-C."
)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    command = _COMMANDS[options.command]
    for name, value in vars(options).items():
        if isinstance(value, str) and is_uri(value):
            setattr(options, name, RedactedUri(value))
    log = logging.getLogger("ingest")
    log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(_FlagFormatter(options))
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with _stdout_to_stderr():
            result = command.run(options)
    except ingest.IngestError as error:
        message = in_flags(str(error), options)
        print(f"ingest {options.command}: {message}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": message}))
        return _WRONG_USAGE if isinstance(error, ingest.ConfigError) else _FAILED
    except KeyboardInterrupt:
        print(f"ingest {options.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    _advise_in_flags(result, options)
    print(json.dumps(result) if options.json else printable_lines(command.describe(result)))
    return _FAILED if result.get("bad") or result.get("leaked") else 0


def _advise_in_flags(result: dict[str, Any], options: argparse.Namespace) -> None:
    if stats := result.get("stats"):
        stats["diagnosis"] = in_flags(stats["diagnosis"], options)
    if "warnings" in result:
        result["warnings"] = [in_flags(warning, options) for warning in result["warnings"]]
    for entry in result.get("bad", ()):
        entry["reason"] = in_flags(entry["reason"], options)


class _FlagFormatter(logging.Formatter):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self._options = options

    def format(self, record: logging.LogRecord) -> str:
        return in_flags(super().format(record), self._options)


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Takes a command's output from `--output` or from its second word."""
        options, rest = super().parse_known_args(args, namespace)
        if "second_word" in options:
            word = vars(options).pop("second_word")
            if bool(word) == bool(options.output):
                self.error("give exactly one output, with --output")
            options.output = word or options.output
        return options, rest

    def error(self, message: str) -> NoReturn:
        """Escapes the message, which may repeat file names that a shell has filled in."""
        super().error(printable_lines(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ingest", description=ingest.__doc__, epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=f"ingest {ingest.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            usage=f"ingest {name} {command.USAGE} [flags]",
            epilog=f"example: {command.EXAMPLE}",
            allow_abbrev=False,  # an abbreviation would break when a flag is added
        )
        subparser.add_argument("data", metavar="DATA", help="a folder, a file or a bucket's URI")
        command.add_arguments(subparser)
        subparser.add_argument(
            "--json", action="store_true", help="print the result, or the error, as a JSON object"
        )
    return parser


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error, also that of native code and child processes."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
