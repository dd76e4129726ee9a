"""Every public name is in the reference, with an example that runs."""

import doctest
import inspect
import json
import re

import pytest

import ingest
from ingest import cluster, extend, tools
from tests.support.processes import REPOSITORY

PAGES = {page.name: page.read_text() for page in REPOSITORY.glob("docs/reference/*.md")}
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (ingest, ingest.recipes, ingest.transforms)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
    if (module, name) != (ingest, "Recipe")  # it is also in ingest.recipes
} | {"ingest.DataLoader": ingest.DataLoader}
NOT_MADE_BY_USERS = "Output", "Prediction", "RedactedUri", "Source"
OF_VOLUMES = ["ingest.recipes.nnunet", "ingest.to_nifti"]


@pytest.fixture
def given(manuals_data):
    """The names that the reference takes for granted."""
    exec(re.search("```python\n(.*?)```", PAGES["data.md"], re.DOTALL)[1], names := {})
    return names


def run_examples(name, given):
    value = PUBLIC[name]
    assert ">>> " in (value.__doc__ or ""), "its docstring has no example"
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    names = {**given, value.__name__: value}
    for test in doctest.DocTestFinder().find(value, globs=vars(ingest.transforms) | names):
        assert not any(example.options.get(doctest.SKIP) for example in test.examples), test.name
        assert not runner.run(test).failed


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in OF_VOLUMES])
def test_example(name, given, request):
    if name == "ingest.apply":
        request.getfixturevalue("shared_ray")
    run_examples(name, given)


def test_examples_of_volumes(data, given, cli, tmp_path):
    real, task = data / "msd/Task04_Hippocampus", tmp_path / "Task04_Hippocampus"
    task.mkdir()
    for folder in ("imagesTr", "labelsTr"):
        (task / folder).symlink_to(real / folder)
    index = json.loads((real / "dataset.json").read_text())
    index |= {"training": index["training"][:1], "numTraining": 1}
    (task / "dataset.json").write_text(json.dumps(index))
    cli("prepare", task, "data/04_3d_tf2")
    for name in OF_VOLUMES:
        run_examples(name, given)


def functions_and_classes():
    """Yields all that users call with arguments. Records describe each field beside it."""
    for module in (ingest, ingest.recipes, ingest.transforms, tools, extend, cluster):
        for name in module.__all__:
            value = getattr(module, name)
            is_made_by_users = module not in (extend, cluster) and name not in NOT_MADE_BY_USERS
            if inspect.isfunction(value) or (inspect.isclass(value) and is_made_by_users):
                yield value
    for owner in (ingest.Loader, ingest.Source, ingest.Predictor):
        members = vars(owner).items()
        yield from (
            value for name, value in members if inspect.isfunction(value) and name[0] != "_"
        )
    yield ingest.Recipe.__call__


def test_docstrings_list_every_argument():
    lacking = [
        f"{value.__qualname__}({name})"
        for value in functions_and_classes()
        if not (inspect.isclass(value) and issubclass(value, Exception | dict))
        for name in inspect.signature(value).parameters
        if name != "self" and not re.search(rf"^ +\**{name}: ", value.__doc__ or "", re.MULTILINE)
    ]
    assert not lacking


def test_the_reference_has_every_name():
    listed = re.findall("^::: (.*)", "\n".join(PAGES.values()), re.MULTILINE)
    whole_modules = {*listed} - {"ingest"}
    assert not [n for n in PUBLIC if n not in listed and n.rpartition(".")[0] not in whole_modules]
