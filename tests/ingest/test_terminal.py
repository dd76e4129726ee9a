"""No text from the data steers a terminal."""

import logging
import os
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from ingest.terminal import printable
from jobs.cli import main
from tests.support.helpers import write_photos

NASTY = "x\x1b[2J\x9b\r\u202e" + os.fsdecode(b"\x9d")
SHOWN = r"x\x1b[2J\x9b\r\u202e\udc9d"


@settings(max_examples=200, derandomize=True)
@given(st.text(st.characters(exclude_categories=())))
def test_no_control_character_is_left(text):
    shown = printable(text)
    assert not {unicodedata.category(c) for c in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert printable(shown) == shown


def test_ordinary_text_in_any_script_is_unchanged():
    text = "猫\u3000пёж قط می\u200cکنم 👩\u200d🔬 C:\\photos\xa0é"
    assert printable(text) == text


def test_log_lines_are_escaped(caplog):
    logging.getLogger("ingest").warning("skipping %s: 100%% bad\nnext line", NASTY)
    assert caplog.messages == [f"skipping {SHOWN}: 100% bad\nnext line"]


@pytest.mark.parametrize(
    "words",
    [
        ["check"],
        ["check", NASTY],
        ["pack", "out"],
        ["preview", "--output", "sheet.png"],
        ["bench", "--batch-size", "5", "--decode-workers", "0"],
    ],
)
def test_commands_show_a_name_escaped(words, cli, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (write_photos(tmp_path / "data", 4) / f"class0/{NASTY}.jpg").write_bytes(b"junk")
    with pytest.raises(SystemExit, match=r"[12]"):
        raise SystemExit(main([words[0], "data", *words[1:]]))
    printed = "".join(capfd.readouterr())
    assert SHOWN in printed and "\x1b" not in printed


def test_an_error_shows_a_name_escaped_and_keeps_it_whole(tmp_path):
    (path := tmp_path / f"{NASTY}\n.jpg").write_bytes(b"junk")
    with pytest.raises(ingest.SampleError) as raised:
        ingest.open(tmp_path)[0]
    assert raised.value.name == str(path) and rf"{SHOWN}\n.jpg" in str(raised.value)
    with pytest.raises(ingest.SourceError) as raised:
        ingest.open(tmp_path / NASTY)
    assert SHOWN in str(raised.value)
