from argparse import Namespace

import pytest

from jobs.flags.advice import in_flags


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("choose one with split=", "choose one with --split"),
        ("pass allow_incomplete=True to go on", "pass --allow-incomplete to go on"),
        ("Pass format='coco' because", "Pass --data-format 'coco' because"),
        ("or pass overwrite=True.", "or pass --overwrite."),
        ("cannot read /data/split=train/a.jpg", "cannot read /data/split=train/a.jpg"),
        ("cannot read split=train/a.jpg", "cannot read split=train/a.jpg"),
        ("for the images alone pass label=False", "for the images alone pass --no-labels"),
        ("Open it with palette=[0, 255], or", "Open it with --palette 0 255, or"),
        ("or palette={0: 0, 255: 255} keeps it", "or --palette 0=0 255=255 keeps it"),
        ("pass classes=[*map(str, range(12))]", "pass --class-names $(seq 0 $((12 - 1)))"),
        ("on GPUs with Pool(device='cuda'), or", "on GPUs with --device cuda, or"),
        ("workers=0 uses no cluster", "--decode-workers 0 uses no cluster"),
        ("Choose with split=, caption= or columns=, or", "Choose with --split, or"),
        ("so split=, format= and columns= do not fit", "so --split and --data-format do not fit"),
        ("leave it out with columns= or label=False", "leave it out with --no-labels"),
        ("or pass rank= and world_size=", "or pass rank= and world_size="),
        ("pass ragged= to the loader", "pass ragged= to the loader"),
    ],
)
def test_advice_is_given_in_the_commands_flags(message, shown):
    options = Namespace(split=None, allow_incomplete=False, data_format=None, overwrite=False)
    options.palette = None
    assert in_flags(message, options) == shown


@pytest.mark.parametrize(
    "name",
    [
        "/data/my split=val copy/a.jpg",
        "/data/run fold=1",
        "/data/photos (fold=1)/a.jpg",
        "cat fold=1 seed=3.jpg",
        "cat label=dog 1.jpg",
    ],
)
def test_a_name_that_looks_like_advice_is_shown_as_it_is(name):
    options = Namespace(split=None, fold=None, label=None)
    shown = in_flags(f"cannot read {name}: it is empty. Pass fold=2, or split='val'", options)
    assert shown == f"cannot read {name}: it is empty. Pass --fold 2, or --split 'val'"
