"""Opening and loading volumes, from folders as the original writes them."""

import pickle
import sys
from collections import Counter

import fsspec
import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from sklearn.model_selection import KFold

import ingest
from actors import operations as op
from actors.backends import cpu
from actors.kinds.label_map import Indices
from ingest.recipes import nnunet
from tests.support.helpers import batch_of, drawn, epoch_of, ranks
from tests.support.processes import command
from tests.support.writers import PATCH, write_volumes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_volumes(tmp_path_factory.mktemp("volumes") / "04_3d_tf2")


def names(source):
    return [source.name(i) for i in range(len(source))]


@pytest.mark.parametrize("nfolds", [2, 5, 11])
def test_folds_are_scikit_learns(folder, nfolds):
    files = np.array(sorted(path.name for path in folder.glob("c*_x.npy")))
    for fold, parts in enumerate(KFold(nfolds, shuffle=True, random_state=12345).split(files)):
        for split, part in zip(("train", "val"), parts, strict=True):
            source = ingest.open(folder.parent, split=split, fold=fold, nfolds=nfolds)
            assert [f"{name}_x.npy" for name in names(source)] == list(files[part])


def test_prepared_volumes_need_scipy_but_no_nibabel(tmp_path, monkeypatch):
    first, second = (write_volumes(tmp_path / name) for name in "ab")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert len(ingest.open(first)) == len([*first.glob("case_*_x.npy")])
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(ingest.ConfigError, match=r"ray-ingest\[medical]"):
        ingest.open(second)


def test_a_config_that_names_a_class_is_refused(tmp_path):
    write_volumes(tmp_path, 1)
    (tmp_path / "config.pkl").write_bytes(pickle.dumps({"patch_size": Counter()}))
    with pytest.raises(ingest.SourceError, match=r"config.pkl .* names collections.Counter"):
        ingest.open(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "case_1_y.npy").unlink(), "lacks 'case_1_y.npy'"),
        (lambda f: np.save(f / "case_1_y.npy", np.zeros((2, 2, 2, 1), "u1")), "case_1_x.*case_1_y"),
        (lambda f: np.save(f / "case_1_x.npy", np.array([{}])), "case_1_x.npy: it holds object"),
        (lambda f: (p := f / "case_1_x.npy").write_bytes(p.read_bytes()[:-4]), "is cut short"),
    ],
)
def test_damage_is_reported_at_open(tmp_path, damage, message):
    damage(write_volumes(tmp_path, 2))
    with pytest.raises(ingest.SourceError, match=message):
        ingest.open(tmp_path)


def test_a_patch_is_a_window_of_its_volume_and_only_that_is_read(folder):
    class Counting(type(fsspec.filesystem("file"))):
        fetched = 0

        def cat_file(self, path, start=None, end=None):
            Counting.fetched += end - start
            return super().cat_file(path, start, end)

    crop = ingest.Recipe(nnunet().steps[:1], layout="channels_last")
    local, remote = ingest.open(folder), ingest.open(folder, filesystem=Counting())
    for seed in range(5):
        batch = batch_of(local, crop, seed=seed)
        assert np.array_equal(batch_of(remote, crop, seed=seed)["image"], batch["image"])
        for name, image, label in zip(names(local), batch["image"], batch["label"], strict=True):
            whole = np.load(folder / f"{name}_x.npy")
            lacks = [max(0, side - n) for side, n in zip([*PATCH, 2], whole.shape, strict=True)]
            whole = np.pad(whole, [(lack // 2, lack - lack // 2) for lack in lacks])
            first = np.argwhere(image[..., 0] > 0)[0]
            start = np.argwhere(whole[..., 0] == image[(*first, 0)])[0] - first
            assert np.array_equal(image, whole[*map(slice, start, start + PATCH)])
            assert np.array_equal(label, image[..., 1:])
    Counting.fetched = 0
    batch_of(remote, crop, [names(remote).index("case_10")])
    assert Counting.fetched == 8 * 12 * 19 * (2 * 4 + 1)  # whole rows of the patch


def test_foreground_bias(folder):
    source = ingest.open(folder)
    source = source.select([names(source).index("case_10")] * 600)

    def shares(oversampling):
        crop = ingest.Recipe(nnunet(oversampling=oversampling).steps[:1])
        labels = batch_of(source, crop)["label"].reshape(600, -1)
        return np.array([((labels == 1).sum(1) == 60).mean(), ((labels == 2).sum(1) == 12).mean()])

    assert shares(1) == pytest.approx([0.5, 0.5], abs=0.06) and shares(1).sum() == 1
    assert shares(0).max() < 0.03 and shares(0.33).sum() == pytest.approx(0.34, abs=0.06)


@pytest.mark.parametrize("patch", [(20, 30, 40), (30, 40)])
def test_drawn_distributions(patch):
    recipe = nnunet(patch_size=patch)
    operations = [operation for key in range(4000) for operation in drawn(recipe, key, 50, 50, 50)]
    of = lambda kind: [operation for operation in operations if type(operation) is kind]  # noqa: E731
    for kind in (op.Zoom, op.Noise, op.Smooth, op.Intensity):
        assert len(of(kind)) / 4000 == pytest.approx(0.15, abs=0.02)
    flips = Counter(mirror.axis for mirror in of(op.Mirror))
    assert sorted(flips) == [0, 1, 2][-len(patch) :] and 1880 < min(flips.values()) < 2120
    for kind, name, low, high in [
        (op.Noise, "sigma", 0, 0.3),
        (op.Smooth, "sigma", 0.5, 1.5),
        (op.Intensity, "brightness", 0.7, 1.3),
        (op.Intensity, "contrast", 0.65, 1.5),
    ]:
        values = [getattr(operation, name) for operation in of(kind)]
        assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 0.001
    assert {zoom.part[2] for zoom in of(op.Zoom)} == set(range(28, 41))
    assert {smooth.planar for smooth in of(op.Smooth)} == {len(patch) == 2}


@pytest.mark.parametrize("channels", [1, 4, 7])
def test_kernels_match_torch_and_scipy(channels):
    rng = np.random.default_rng(0)
    image = rng.normal(size=(11, 14, 17, channels)).astype(np.float32)
    labels = rng.integers(4, size=(11, 14, 17, 1), dtype=np.uint8)

    def run(operation):
        canvas = op.Canvas(11, 14, 17)
        canvas.followers["label"] = moved = Indices(labels, canvas.sides, 0)
        canvas.apply(operation)
        return cpu.execute(operation, image.copy()), moved.array()

    expected, moved = image[1:9, 1:12, 2:15], torch.tensor(labels[1:9, 1:12, 2:15, 0])[None, None]
    for axis in range(3):  # torch has no tricubic kernel, but it is separable
        lines = torch.tensor(np.moveaxis(expected, axis, 3).copy())
        size = lines.shape[2], image.shape[axis]
        lines = torch.nn.functional.interpolate(lines, size, mode="bicubic")
        expected = np.moveaxis(lines.numpy(), 3, axis)
    moved = torch.nn.functional.interpolate(moved, image.shape[:3], mode="nearest-exact")
    zoomed, zoomed_labels = run(op.Zoom((8, 11, 13)))
    assert np.allclose(zoomed, expected, atol=1e-4)
    assert np.array_equal(zoomed_labels[..., 0], moved[0, 0])
    for planar, axes in ((False, (0, 1, 2)), (True, (1, 2))):
        expected = ndimage.gaussian_filter(image, 1.2, mode="mirror", radius=4, axes=axes)
        assert np.allclose(run(op.Smooth(1.2, planar))[0], expected, atol=1e-5)
    assert np.allclose(run(op.Intensity(1.2, 0.7))[0], 1.2 * (0.5 + 0.7 * (image - 0.5)), atol=1e-5)
    noise = run(op.Noise(0.2, rng))[0] - image
    assert stats.kstest(noise.ravel(), stats.norm(0, 0.2).cdf).pvalue > 0.001
    assert np.array_equal(run(op.Mirror(1))[1], labels[:, ::-1])


@pytest.mark.parametrize("backend", ["dali", "torch"])
def test_every_back_end_gives_the_same_patches(folder, backend):
    source = ingest.open(folder).select(np.arange(66) % 11)
    found, expected = batch_of(source, nnunet(), on=(backend, "cpu")), batch_of(source, nnunet())
    assert np.array_equal(found["label"], expected["label"])
    assert np.allclose(found["image"], expected["image"], rtol=1e-5, atol=1e-4)


def test_shapes_of_slabs_layouts_and_benchmark_mode(folder, tmp_path):
    flat = ingest.open(write_volumes(tmp_path, 2, [12, 10]))
    for source, options, shape in [
        (flat, {"slices": 4}, (2, 4, 12, 10, 2)),
        (flat, {"slices": 4, "layout": "channels_first"}, (2, 4, 2, 12, 10)),
        (ingest.open(folder), {"layout": "channels_first"}, (2, 2, 8, 12, 10)),
        (ingest.open(folder), {"patch_size": (4, 5, 6)}, (2, 4, 5, 6, 2)),
    ]:
        batch = batch_of(source, nnunet(**options), [0, 1])
        assert (batch["image"].shape, batch["image"].dtype) == (shape, np.float32)
        assert batch["label"].dtype == np.uint8 and batch["label"].size * 2 == batch["image"].size
    source, recipe = ingest.open(folder), nnunet(benchmark=True, bench_steps=30)
    centre = np.load(folder / "case_10_x.npy")[14:22, 4:16, 4:14]
    assert np.array_equal(
        batch_of(source, recipe, [names(source).index("case_10")])["image"][0], centre
    )
    assert len(ingest.Loader(source, recipe, batch_size=2)) == 30
    with pytest.raises(ingest.ConfigError, match=r"recipes\.nnunet"):
        ingest.Loader(source, ingest.recipes.imagenet(), batch_size=2)


def test_ranks_agree_and_may_outnumber_the_validation_cases(folder):
    train, val = (ingest.open(folder, split=split) for split in ("train", "val"))
    with (
        ranks(1, train, nnunet(), batch_size=4) as one,
        ranks(2, train, nnunet(), batch_size=2) as two,
    ):
        assert epoch_of(one) == epoch_of(two)
        assert next(iter(one[0].tensorflow()))["image"].shape == (4, *PATCH, 2)
        assert next(iter(one[0].torch()))["label"].dtype == torch.uint8
    with ranks(4, val, nnunet(train=False), batch_size=1) as loaders:
        *batches, filler = (batch for loader in loaders for batch in loader)
    assert [batch["case"][0] for batch in batches] == names(val) and not filler["mask"].any()
    for batch in batches:
        assert np.array_equal(batch["image"][0], np.load(folder / f"{batch['case'][0]}_x.npy"))


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "patch"), [("torch", [12, 10]), ("tensorflow", PATCH)])
def test_the_u_net_learns(shared_ray, tmp_path, framework, patch):
    (data := tmp_path / "data").mkdir()
    for number, path in enumerate(sorted(write_volumes(data, patch=patch).glob("c*_x.npy"))):
        y = np.zeros((*np.load(path).shape[:3], 1), np.uint8)
        y[:, 2:8, 2:8], y[:, 12:18, :6] = 1, 2
        np.save(path, np.float32((y == [1, 2]) + number / 1000))  # no case is another's copy
        np.save(str(path).replace("_x.npy", "_y.npy"), y)
    flags = ["--recipe", "nnunet", "--workers", 2, "--epochs", 25, "--framework", framework]
    result = command("train", data, *flags, "--fold", 1, cwd=tmp_path, RAY_ADDRESS=shared_ray)
    assert result["val_samples"] == 2 and 0.6 < result["dice"] <= 1
    assert np.mean(result["losses"][-5:]) < 0.7 * result["losses"][0]
