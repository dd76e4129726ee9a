import sys
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL, SMALL_EVAL, ids_of, ranks
from tests.support.processes import run

CHANNELS_LAST = ingest.recipes.imagenet(size=16, layout="channels_last")


def arrays(dataset):
    return list(dataset.as_numpy_iterator())


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, values in theirs.items():
            values = np.asarray(values)
            assert ours[name].dtype == values.dtype and np.array_equal(ours[name], values), name


@pytest.mark.parametrize(
    ("recipe", "last"),
    [
        (SMALL, "drop"),
        (CHANNELS_LAST, "pad"),
        (ingest.Recipe([T.CenterCrop(8)], train=False), "short"),
        (ingest.recipes.simclr(size=16, mode="finetune", train=False), None),
        (ingest.Recipe([T.Views([[T.CenterCrop(8)]], small=[[T.RandomCrop(4)]] * 2)]), "pad"),
    ],
)
def test_torch_and_tensorflow_ranks_get_the_same(source, recipe, last):
    with ranks(2, source.select(range(49)), recipe, batch_size=12, last=last) as (_, loader):
        expected = [list(loader.torch("cpu")) for _ in range(2)]
        loader.set_epoch(0)
        dataset = loader.tensorflow()
        assert dataset.cardinality() == len(loader)
        for epoch in expected:
            assert_same(arrays(dataset), epoch)
        assert loader.epoch == 2


def test_large_batches_are_exact(source, executor):
    recipe = ingest.recipes.imagenet(train=False, size=256, layout="channels_last")
    with ingest.Loader(source, recipe, batch_size=48, last="pad") as loader:
        assert_same(arrays(loader.tensorflow()), list(loader))


@pytest.mark.parametrize("recipe", ["ade20k", "spade"])
def test_label_maps(data, recipe):
    source = ingest.open(data / "ade20k", split="train")
    recipe = getattr(ingest.recipes, recipe)(train=False, layout="channels_last")
    with ingest.Loader(source, recipe, batch_size=4, last="pad") as loader:
        dataset = loader.tensorflow()
        assert dataset.element_spec["label"].shape == dataset.element_spec["image"].shape[:3]
        assert_same(arrays(dataset), list(loader))
        _, labels, weights = arrays(loader.tensorflow(map=ingest.for_keras))[1]
    assert labels.min() == 0 and weights.shape == labels.shape and not weights[2:].any()


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_large_batches_that_are_kept_are_not_overwritten(source, layout):
    recipe = ingest.recipes.imagenet(size=600, layout=layout)
    with ingest.Loader(source.select(range(80)), recipe, batch_size=8) as loader:
        expected = [batch["image"].sum(dtype=float) for batch in loader]
        loader.set_epoch(0)
        kept = {n: batch["image"] for n, batch in enumerate(loader.tensorflow()) if n % 3 == 0}
    assert [image.numpy().sum(dtype=float) for image in kept.values()] == expected[::3]


def test_shapes_are_static_where_they_are_fixed(source):
    def shape(recipe, batch_size):
        with ingest.Loader(source, recipe, batch_size=batch_size) as loader:
            return loader.tensorflow().element_spec["image"].shape.as_list()

    assert shape(CHANNELS_LAST, 8) == [8, 16, 16, 3]
    assert shape(SMALL_EVAL, 8) == [None, 3, 16, 16] and shape(SMALL_EVAL, 10)[0] == 10
    assert shape(ingest.Recipe([T.Resize(9)]), 1) == [1, 3, None, None]
    assert shape(ingest.Recipe([T.CenterCrop(9), T.Map(lambda s, rng: s)]), 2)[2:] == [None] * 2


def test_each_iteration_is_the_next_epoch_but_a_look_moves_nothing(source, executor):
    with ingest.Loader(source, SMALL, batch_size=25) as loader:
        first, second = ids_of(loader), ids_of(loader)
        loader.set_epoch(0)
        dataset = loader.tensorflow()
        for taken in (0, 1, 1):
            assert ids_of(arrays(dataset.take(taken))) == first[: 25 * taken]
        assert (loader.epoch, loader.step) == (0, 0)
        assert ids_of(arrays(dataset.take(3))) == first[:75] and loader.step == 3
        assert ids_of(arrays(dataset.take(2))) == second[:50]
        with pytest.raises(tf.errors.OpError, match="keep one iterator"):
            for _ in range(12):
                next(iter(dataset))
        loader.set_epoch(0, step=3)
        assert ids_of(arrays(dataset.prefetch(4))) == first[75:]
        assert ids_of(arrays(dataset)) == second and dataset.cardinality() == 4
        loader.set_epoch(0)
        assert ids_of(arrays(dataset.repeat(2).prefetch(8))) == first + second
        left_open = dataset.as_numpy_iterator()
        next(left_open)
    with pytest.raises(tf.errors.OpError, match="closed during this iteration"):
        next(left_open)
    assert loader.stepper._prefetcher is None


def test_a_strategy_takes_no_batch_before_the_trainer_does(source):
    with ingest.Loader(source, SMALL, batch_size=10) as loader:
        batches = iter(loader.distribute(tf.distribute.OneDeviceStrategy("cpu")))
        for _ in range(3):
            next(batches)
        time.sleep(0.2)
        assert loader.step == 3


def test_a_map_in_this_process_leaves_the_trainers_generators_alone(source):
    recipe = ingest.Recipe([T.CenterCrop(8), T.Map(lambda sample, rng: time.sleep(0.01) or sample)])
    with ingest.Loader(source.select(range(16)), recipe, batch_size=2) as loader:
        np.random.seed(1)
        drawn = [time.sleep(0.005) or np.random.rand() for _ in loader.tensorflow()]
    assert drawn == np.random.RandomState(1).rand(8).tolist()


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16])
def test_half_floats_arrive(source, dtype):
    def images(dtype):
        recipe = ingest.Recipe([T.CenterCrop(8), T.Normalize([0.4], [0.3], dtype=dtype)])
        return next(iter(ingest.Loader(source, recipe, batch_size=4).tensorflow()))["image"]

    found = images(dtype)
    assert found.dtype == dtype and tf.reduce_all(found == tf.cast(images("float32"), dtype))


def test_a_batch_first_fetched_after_closing_gives_the_same_error(source, shared_ray):
    with ingest.Loader(source, SMALL, batch_size=5) as loader:
        left_open = loader.tensorflow().as_numpy_iterator()
        next(left_open)
    for _ in range(8):  # past all that was prefetched
        with pytest.raises(tf.errors.OpError, match="closed during this iteration"):
            next(left_open)


def test_text_and_errors_cross(photos, tmp_path):
    (tmp_path / "bad.jpg").write_text("<html>")
    (tmp_path / "a.csv").write_text(f"path,note\n{photos}/class0/000.jpg,é\nbad.jpg,\n")
    source = ingest.open(tmp_path / "a.csv", columns=["note"])
    with ingest.Loader(source, SMALL_EVAL, batch_size=1) as loader:
        batches = loader.tensorflow().as_numpy_iterator()
        assert next(batches)["note"].tolist() == ["é".encode()]
        with pytest.raises(tf.errors.OpError, match=r"bad\.jpg: it is not an image"):
            next(batches)


def test_keras_fits_30_epochs_without_leaking_and_ignores_fillers(source):
    import keras

    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(4)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, weighted_metrics=["accuracy"])
    threads = []
    count = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: threads.append(psutil.Process().num_threads())
    )
    with ingest.Loader(source, CHANNELS_LAST, batch_size=50) as loader:
        model.fit(loader.tensorflow(map=ingest.for_keras), epochs=30, verbose=0, callbacks=[count])
        assert loader.epoch == 30 and model.optimizer.iterations == 60
    assert max(threads[-10:]) <= max(threads[:10]) + 2
    recipe = ingest.recipes.imagenet(size=16, train=False, layout="channels_last")
    with ingest.Loader(source, recipe, batch_size=64, last="pad") as loader:
        dataset = loader.tensorflow(map=ingest.for_keras)
        hits = model.predict(dataset, verbose=0)[:100].argmax(1) == np.repeat(range(4), 25)
        assert model.evaluate(dataset, verbose=0)[1] == pytest.approx(hits.mean())


def test_distribute_refuses_a_strategy_that_disagrees_about_ranks(source):
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    with pytest.raises(ingest.ConfigError, match=r"rank 1 of 2.*worker 0 of 1"):
        ingest.Loader(source, SMALL, batch_size=5, rank=1, world_size=2).distribute(strategy)


TWO_REPLICAS = """
import sys
sys.modules.update(torch=None, torchvision=None)
import tensorflow as tf
import ingest
halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
recipe = ingest.recipes.imagenet(size=16, train=False)
loader = ingest.Loader(ingest.open(sys.argv[1]), recipe, batch_size=33)
steps = [strategy.experimental_local_results(b["index"]) for b in loader.distribute(strategy)]
print(len(steps), sorted(int(i) for step in steps for part in step for i in part))
left_open = iter(loader.tensorflow())
next(left_open)
"""


@pytest.mark.slow
def test_replicas_share_a_batch_without_torch_and_nothing_hangs_at_exit(photos, shared_ray):
    done = run(sys.executable, "-c", TWO_REPLICAS, photos, RAY_ADDRESS=shared_ray, timeout=120)
    assert done.stdout == f"4 {[*range(100)]}\n" and "Traceback" not in done.stderr
