"""The manual's code runs, its commands parse, and its links lead somewhere."""

import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

import ingest
from jobs.cli import _parser
from tests.support.processes import REPOSITORY
from tests.support.runs import write_run

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
PAGES += sorted(REPOSITORY.glob("docs/tutorials/*.md"))
# What makes the data that a page's Python opens.
MADE_BY = {
    "volumes.md": "ingest prepare",
    "storage.md": "ingest pack",
    "commands.md": "ingest features",
}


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


def examples(page):
    """Each Python block, and what it claims to print: a `text` block below it, or its comments."""
    pattern = r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?"
    for code, output in re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL):
        comments = re.findall("^# (.*)", code, re.MULTILINE) if "print(" in code else []
        yield code, output.splitlines() or comments


def taken_for_granted(page):
    source, recipe = ingest.open("data/imagenet/train"), ingest.recipes.imagenet(size=32)
    Path("data/faces.csv").write_text(f"photo,age,height,caption\n{source.name(0)},3,1.1,hi")
    return {
        "ingest": ingest,
        "torch": torch,
        "Path": Path,
        **dict.fromkeys(("source", "photos", "drawings"), source),
        "recipe": recipe,
        "loader": ingest.Loader(source, recipe, batch_size=32),
        "model": lambda images: images.flatten(1)[:, :1000],
        "criterion": torch.nn.functional.cross_entropy,
        "checkpoint": {},
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
        **(keras_parts() if page.name == "tensorflow.md" else {}),
    }


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_runs(page, manuals_data, cli, request, monkeypatch):
    if page.name == "fine-tuning.md":  # untrained weights will do
        write_run(Path("runs/first"), "timm/resnet18.a1_in1k")
    if page.name == "commands.md":
        request.getfixturevalue("resnet18")
        request.getfixturevalue("shared_ray")
        monkeypatch.delenv("INGEST_EXECUTOR")
    for words in commands(page):
        if " ".join(words[:2]) == MADE_BY.get(page.name):
            cli(*words[1:])
    names = taken_for_granted(page)
    for code, output in examples(page):
        before = dict(names)
        with redirect_stdout(io.StringIO()) as printed:
            exec(re.sub(r"\b90\)", "1)", code), names)  # one epoch will do
        if output and "print(" in code:
            assert printed.getvalue().splitlines() == output
        if not re.search(r"\bfor\b|\bnext\(|\.fit\(", code):
            try_out([v for name, v in names.items() if v is not before.get(name)], names["source"])


def try_out(values, source):
    """The loaders and recipes that a block makes and does not use."""
    loaders = [value for value in values if isinstance(value, ingest.Loader)]
    recipes = [value for value in values if isinstance(value, ingest.Recipe)]
    for loader in loaders or [ingest.Loader(source, each, batch_size=2) for each in recipes]:
        with loader:
            assert next(iter(loader))["mask"].all()
