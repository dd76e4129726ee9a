"""The manual's code runs, its commands parse, and its links lead somewhere."""

import io
import re
import shlex
from contextlib import redirect_stdout

import pytest
import torch
from processes import REPOSITORY

import ingest
from jobs.cli import _parser

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# What makes the data that a page's Python opens.
MADE_BY = {
    "volumes.md": "ingest prepare",
    "packs.md": "ingest pack",
    "features.md": "ingest features",
}
# In these, each comment on a line of its own is what the code prints.
SHOW_THEIR_OUTPUT = {"distributed.md", "packs.md", "segmentation.md", "volumes.md"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    found = re.findall(r"(?:^|-- )(ingest [^>#\n]*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line) for line in found]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}


def keras_parts():
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(100)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return {"model": model, "strategy": tf.distribute.get_strategy(), "step": len}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for words in commands(page):
        assert _parser().parse_args(words[1:]).command == words[1]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_runs(page, data, shared_ray, cli, tmp_path, monkeypatch, request):
    (tmp_path / "data").mkdir()
    for folder in ("imagenet", "tfds", "ade20k/ADEChallengeData2016", "msd/Task04_Hippocampus"):
        (tmp_path / "data" / folder.rpartition("/")[2]).symlink_to(data / folder)
    monkeypatch.chdir(tmp_path)
    if page.name == "features.md":
        request.getfixturevalue("resnet18")
    for words in commands(page):
        if " ".join(words[:2]) == MADE_BY.get(page.name):
            cli(*words[1:])
    source, recipe = ingest.open("data/imagenet/train"), ingest.recipes.imagenet(size=32)
    given = {
        **dict.fromkeys(("source", "photos", "drawings"), source),
        "recipe": recipe,
        "loader": ingest.Loader(source, recipe, batch_size=32),
        "model": lambda images: images.flatten(1)[:, :1000],
        "criterion": torch.nn.functional.cross_entropy,
        "checkpoint": {},
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    (tmp_path / "data/faces.csv").write_text(f"photo,age,height,caption\n{source.name(0)},3,1.1,hi")
    if page.name == "tensorflow.md":
        given |= keras_parts()
    names = {"ingest": ingest, "torch": torch, **given}
    for block in blocks(page, "python"):
        with redirect_stdout(io.StringIO()) as printed:
            exec(re.sub(r"\b90\)", "1)", block), names)  # one epoch will do
        if page.name in SHOW_THEIR_OUTPUT:
            assert printed.getvalue().splitlines() == re.findall("^# (.*)", block, re.MULTILINE)
            continue
        for name, value in [*names.items()]:
            if isinstance(value, ingest.Recipe) and value is not recipe:
                names[name], value = recipe, ingest.Loader(source, value, batch_size=2)
            if isinstance(value, ingest.Loader):
                with value:
                    assert next(iter(value))["mask"].all()
