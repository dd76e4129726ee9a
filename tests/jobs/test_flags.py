from argparse import Namespace

import pytest

from jobs.flags import in_flags


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("choose one with split=", "choose one with --split"),
        ("pass allow_incomplete=True to go on", "pass --allow-incomplete to go on"),
        ("Pass format='coco' because", "Pass --data-format 'coco' because"),
        ("or pass overwrite=True.", "or pass --overwrite."),
        ("cannot read /data/split=train/a.jpg", "cannot read /data/split=train/a.jpg"),
        ("cannot read split=train/a.jpg", "cannot read split=train/a.jpg"),
        ("pass ragged= to the loader", "pass ragged= to the loader"),
    ],
)
def test_advice_is_given_in_the_commands_flags(message, shown):
    options = Namespace(split=None, allow_incomplete=False, data_format=None, overwrite=False)
    assert in_flags(message, options) == shown
