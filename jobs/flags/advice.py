"""Rewrites the library's advice, which names Python's arguments, with a command's flags."""

import argparse
import re

from jobs.flags.data import DATA_FLAGS

_PYTHON_VALUE = r"'[^']*'|\d+|True|False|\[[\d, ]+]|\{[\d:, ]+}"
# A word of its own, unlike the folder `split=train/` in a path.
_ARGUMENT = re.compile(rf"(?<![^ (])(\w+)=({_PYTHON_VALUE})?(?=[ ,;:)]|\.?$|\. )", re.MULTILINE)
_END_OF_CLAUSE = re.compile(r"[,;:.] |\n")
_SLASH_OR_FILE_ENDING = re.compile(r"/|\.[A-Za-z]")
_NAME = r"(?:--[a-z-]+|[a-z_]+=)"
_ALTERNATIVES = re.compile(rf"(?<= ){_NAME}(?:, {_NAME})* (or|and) {_NAME}(?=[ ,;]|\.?$)")
_PHRASES = {
    r"\blabel=False": "--no-labels",
    r"\bcaption=False": "--no-caption",
    r"\btrimmed=False": "--no-trimmed",
    r"\bclasses=\[\*map\(str, range\((\d+)\)\)]": r"--class-names $(seq 0 $((\1 - 1)))",
    r"\bworkers=0": "--decode-workers 0",
    r"\bPool\(device='cuda'\)": "--device cuda",
    r"\bPool\('cpu'\)": "--backend cpu",
    r"\bdrop placement and gpus_per_worker": "drop --placement and --gpus-per-worker",
    r"\bdrop gpus_per_worker": "drop --gpus-per-worker",
    r"\bLower workers or gpus_per_worker": "Lower --decode-workers or --gpus-per-worker",
    r"\bLower \w*batch_size, or pass last=.*": "Lower --batch-size",
    r"\bpass a pyarrow.fs or fsspec filesystem as filesystem=": "copy the data, or mount it",
}
"""Advice that takes more than an argument's name to say in flags."""


def in_flags(message: str, options: argparse.Namespace) -> str:
    """Returns the message with `--split 'val'` for `split='val'`, and so on.

    An argument for which the command has no flag is left out of a list of alternatives.
    """

    def flag(found: re.Match[str]) -> str:
        name, value = DATA_FLAGS.get(found[1], found[1]), found[2]
        if name not in vars(options) or value == "False" or _is_in_file_name(found):
            return found[0]
        if value and value[0] in "[{":
            value = value[1:-1].replace(",", "").replace(": ", "=")
        return "--" + name.replace("_", "-") + ("" if value in (None, "True") else f" {value}")

    for phrase, flags in _PHRASES.items():
        message = re.sub(phrase, flags, message)
    return _ALTERNATIVES.sub(_flags_alone, _ARGUMENT.sub(flag, message))


def _is_in_file_name(found: re.Match[str]) -> bool:
    """Tells the `fold=1` of a name with spaces, as in `runs/net fold=1 best.jpg`, from advice."""
    before = _END_OF_CLAUSE.split(found.string[: found.start()])[-1]
    after = _END_OF_CLAUSE.split(found.string[found.end() :])[0]
    is_number = (found[2] or "").isdecimal()
    return is_number and bool(_SLASH_OR_FILE_ENDING.search(f"{before} {after}"))


def _flags_alone(alternatives: re.Match[str]) -> str:
    *others, last = re.findall(r"--[a-z-]+", alternatives[0]) or [alternatives[0]]
    return f"{', '.join(others)} {alternatives[1]} {last}" if others else last
