import sys
from collections import Counter

import pytest
import torch

import ingest
from actors import backends, kinds
from actors.kinds.schema import Schema
from ingest import Pool
from ingest.pipeline.placement import Hardware, choose, choose_for
from ingest.runtime import devices
from ingest.runtime.capacity import Capacity
from tests.support.helpers import IMAGES

BOTH = [*backends.BATCH_BACKENDS]
NO_GPU = Hardware(BOTH, None, 0, False)
SPARE_GPU = Hardware(BOTH, "cuda:1", 1, True)
TRAINERS_HOLD_ALL = Hardware(BOTH, "cuda:1", 0, True)
GPUS_SCALE_FROM_ZERO = Hardware(["torch"], None, 0, True)


@pytest.mark.parametrize(
    ("options", "situation", "expected"),
    [
        ({}, NO_GPU, "cpu cpu cluster"),
        ({}, SPARE_GPU, "torch cuda:0 cluster"),
        ({}, TRAINERS_HOLD_ALL, "torch cuda:1 trainer"),
        ({}, Hardware(["torch"], None, 2, True), "torch cuda:0 cluster"),
        ({}, Hardware([], None, 2, True), "cpu cpu cluster"),
        ({}, GPUS_SCALE_FROM_ZERO, "cpu cpu cluster"),
        ({"device": "cuda"}, GPUS_SCALE_FROM_ZERO, "torch cuda:0 cluster"),
        ({"device": "cpu"}, SPARE_GPU, "cpu cpu cluster"),
        ({"backend": "cpu"}, SPARE_GPU, "cpu cpu cluster"),
        ({"backend": "torch"}, NO_GPU, "torch cpu cluster"),
        ({"placement": "trainer"}, SPARE_GPU, "torch cuda:1 trainer"),
        ({"placement": "trainer"}, NO_GPU, "cpu cpu trainer"),
        ({"placement": "cluster"}, TRAINERS_HOLD_ALL, "cpu cpu cluster"),
    ],
)
def test_auto(options, situation, expected):
    choice = choose(Pool(**options), situation)
    assert f"{choice.backend} {choice.device} {choice.placement}" == expected


def cluster_of(own_node, **gpus):
    nodes = {n: Counter({"CPU": 8, "GPU": k, "accelerator_type:H100": 1}) for n, k in gpus.items()}
    return Capacity(nodes, {node: Counter() for node in nodes}, Counter(), False, own_node)


@pytest.fixture
def chosen(monkeypatch):
    """On a machine with a GPU, in a program that has imported torch and these frameworks."""
    monkeypatch.setattr(devices, "rank_device", lambda: torch.device("cuda:0"))

    def choice(recipe, capacity, *frameworks, pool=None, destination=None):
        for name in ("tensorflow", "jax"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        for name in frameworks:
            monkeypatch.setitem(sys.modules, name, object())
        return choose_for(
            pool or Pool(), recipe, capacity, in_trainer=True, destination=destination
        )

    return choice


def test_auto_takes_the_gpu_for_every_recipe_but_not_for_a_map(chosen):
    recipes, T, machine = ingest.recipes, ingest.transforms, cluster_of(None, here=1)
    pairs = Schema({"image": kinds.Image(), "label": kinds.LabelMap()})
    for bound in (
        recipes.imagenet().bind(IMAGES),
        recipes.simclr(num_classes=2).bind(
            Schema({"image": kinds.Image(), "label": kinds.Label()})
        ),
        recipes.ade20k().bind(pairs),
        recipes.spade().bind(pairs),
        recipes.nnunet().bind(Schema({"image": kinds.Volume((8, 8, 8), 1)})),
    ):
        assert chosen(bound, machine).device == "cuda:0"
    mapped = ingest.Recipe([T.Views([[], [T.RandomApply([T.Map(print)], 0.1)]])]).bind(IMAGES)
    assert chosen(mapped, machine).backend == "cpu"


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_auto_leaves_tensorflow_and_jax_their_gpus(chosen, framework):
    recipe, machine = ingest.recipes.imagenet().bind(IMAGES), cluster_of(None, here=1)
    assert chosen(recipe, machine, framework).backend == "cpu"
    assert chosen(recipe, cluster_of("here", here=2), framework).backend == "cpu"
    elsewhere = chosen(recipe, cluster_of("here", here=2, there=1), framework)
    assert (elsewhere.device, elsewhere.placement, elsewhere.avoid) == (
        "cuda:0",
        "cluster",
        ("here",),
    )
    assert chosen(recipe, machine, framework, pool=Pool(device="cuda")).device == "cuda:0"
    # A torch trainer may have imported it for TensorBoard alone.
    assert chosen(recipe, machine, framework, destination="cuda:3").device == "cuda:3"


def test_the_gpus_of_trainers_that_ray_did_not_start_are_not_spare(chosen, monkeypatch):
    recipe, both = ingest.recipes.imagenet().bind(IMAGES), cluster_of("here", here=2, there=2)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert chosen(recipe, cluster_of("here", here=2)).placement == "trainer"
    assert (chosen(recipe, both).placement, chosen(recipe, both).avoid) == ("cluster", ("here",))
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert chosen(recipe, both).placement == "trainer"
    assert chosen(recipe, both, pool=Pool(placement="cluster")).device == "cuda:0"


@pytest.mark.parametrize(
    ("variable", "current", "used", "expected"),
    [
        ("LOCAL_RANK", 3, [], 3),  # Lightning with devices=[2, 3]
        ("LOCAL_RANK", 0, [0], 0),  # with devices=[1, 0]
        ("LOCAL_RANK", 0, [], 1),
        ("LOCAL_RANK", 0, [0, 1], 1),  # a checkpoint was loaded onto card 0
        ("SLURM_LOCALID", 0, [], 1),
        ("OMPI_COMM_WORLD_LOCAL_RANK", 0, [], 1),
    ],
)
def test_the_card_of_the_second_local_rank(monkeypatch, variable, current, used, expected):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "memory_allocated", used.count)
    assert devices.rank_device() == torch.device("cuda", expected)


def test_asking_for_what_is_absent(monkeypatch):
    with pytest.raises(ingest.ConfigError, match="no GPU"):
        choose(Pool(device="cuda"), NO_GPU)
    with pytest.raises(ingest.ConfigError, match=r"pip install 'ray-ingest\[cuda12\]'"):
        choose(Pool(device="cuda"), Hardware([], None, 1, True))
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    for backend in BOTH:
        with pytest.raises(ingest.ConfigError, match=rf"pip install 'ray-ingest\[{backend}\]'"):
            Pool(backend)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "opencl"},
        {"backend": "cpu", "device": "cuda"},
        {"workers": 0, "placement": "cluster"},
        {"workers": 0, "gpus_per_worker": 0.5},
        {"workers": (0, 2)},
        {"workers": False},
        {"workers": (3, 1)},
        {"gpus_per_worker": 2},
        {"gpus_per_worker": 0.5, "placement": "trainer"},
    ],
)
def test_contradictions(options):
    with pytest.raises(ingest.ConfigError):
        Pool(**options)
