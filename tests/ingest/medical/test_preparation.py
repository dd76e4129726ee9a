"""`ingest prepare` against the specification, written out with scikit-image."""

import json
import logging
import os
import pickle
import shutil

import nibabel
import numpy as np
import pytest
from skimage.transform import resize

import ingest
from tests.support.processes import command, killed

SPINE = "msd/not_msd/spinal_cord"


def reference(image_path, label_path, target, patch, ct=None):
    """x, y and meta. Without a `patch`, nothing is padded."""
    file = nibabel.load(image_path)
    image = file.get_fdata(dtype=np.float32).T
    image = image if image.ndim == 4 else image[None]
    label = nibabel.load(label_path).get_fdata().T.round().astype(np.uint8)
    spacing, where = file.header["pixdim"][1:4].tolist()[::-1], np.argwhere((image > 0).any(0))
    meta = np.array([where.min(0), where.max(0) + 1, label.shape])
    box = tuple(map(slice, meta[0], meta[1]))
    image, label = image[:, *box], label[box]
    if len(target) == 3 and spacing != target:
        shape = (np.array(spacing) / target * label.shape).astype(int)

        def scaled(array, order):
            options = {"mode": "edge", "clip": True, "anti_aliasing": False}
            if max(max(s) / min(s) for s in (spacing, target)) < 3:
                return resize(array, shape, order, **options)
            planes = np.stack([resize(plane, shape[1:], order, **options) for plane in array])
            return resize(planes, shape, 0, **options)

        image, old, label = np.stack([scaled(c, 3) for c in image]), label, np.zeros(shape, "u1")
        for value in np.unique(old)[1:]:
            label[scaled((old == value).astype(float), 1) >= 0.5] = value
    image = image.astype(float)
    for channel in image:
        if ct:
            channel[...] = (channel.clip(ct[0], ct[1]) - ct[2]) / ct[3]
        else:
            inside = channel[channel != 0]
            channel[channel != 0] = (inside - inside.mean()) / inside.std()
    arrays = [np.moveaxis(image, 0, 3), label[..., None]]
    for axis, side in enumerate(patch or (), 3 - len(patch or ())):
        lack = max(0, side - arrays[0].shape[axis])
        borders = [(lack // 2, lack - lack // 2) if n == axis else (0, 0) for n in range(4)]
        arrays = [np.pad(array, borders) for array in arrays]
        if len(patch) == 2:
            start = (arrays[0].shape[axis] - side) // 2
            arrays = [array.take(range(start, start + side), axis) for array in arrays]
    return *arrays, meta


def write_task(folder, pairs, modality=("MRI",), classes=2):
    """Each of a pair is a path or a nibabel image."""
    training = []
    for number, pair in enumerate(pairs):
        training.append({key: f"./{key}sTr/case_{number}.nii.gz" for key in ("image", "label")})
        for volume, name in zip(pair, training[-1].values(), strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            save = shutil.copyfile if isinstance(volume, os.PathLike) else nibabel.save
            save(volume, folder / name)
    labels = {str(number): f"class {number}" for number in range(classes)}
    description = {"modality": dict(enumerate(modality)), "labels": labels, "training": training}
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


def nifti(array, spacing=(1, 1, 1)):
    return nibabel.Nifti1Image(np.asarray(array, np.float32), np.diag([*spacing, 1]))


def assert_matches(task, output, target, patch, ct=None):
    for entry in json.loads((task / "dataset.json").read_text())["training"]:
        case = os.path.basename(entry["image"]).removesuffix(".nii.gz")
        x, y, meta = reference(task / entry["image"], task / entry["label"], target, patch, ct)
        found = np.load(output / f"{case}_x.npy")
        assert (found.dtype, found.shape) == (np.float32, x.shape)
        assert np.allclose(found, x, atol=1e-3)
        name, expected = ("y", y) if patch else ("meta", meta)
        found = np.load(output / f"{case}_{name}.npy")
        assert found.dtype == expected.dtype and np.array_equal(found, expected)


def dice(first, second):
    return 2 * ((first == second) & (first > 0)).sum() / ((first > 0).sum() + (second > 0).sum())


@pytest.mark.parametrize("patch", [[40, 56, 40], [56, 40]])
def test_hippocampus_in_every_mode(data, local_workers, cli, tmp_path, patch):
    task, dim = data / "msd/Task04_Hippocampus", len(patch)
    for mode in ("train", "val", "test"):
        cli("prepare", task, tmp_path, "--dim", dim, "--mode", mode)
    assert_matches(task, tmp_path, [1] * dim, patch)
    assert_matches(task, tmp_path / "val", [1] * dim, None)
    config = {"patch_size": patch, "spacings": [1] * dim, "n_class": 3, "in_channels": 1}
    assert pickle.loads((tmp_path / "config.pkl").read_bytes()) == config
    assert len(ingest.open(tmp_path, split="test")) == 6
    assert len(ingest.open(tmp_path / "val", fold=0)) == 12
    assert cli("prepare", task, tmp_path, "--dim", dim)["written"] == 0
    assert "is prepared for" in cli("prepare", task, tmp_path, "--dim", 5 - dim, status=2)["error"]
    original = nibabel.load(task / "labelsTr/hippocampus_001.nii.gz")
    labels = np.load(tmp_path / "hippocampus_001_y.npy")
    for prediction in (labels, labels[None], np.eye(3)[labels[..., 0]]):
        image = task / "imagesTr/hippocampus_001.nii.gz"
        restored = ingest.to_nifti(prediction, image, prepared=tmp_path)
        assert np.array_equal(restored.get_fdata(), original.get_fdata())
        assert np.array_equal(restored.affine, original.affine)


def test_anisotropic_spacing_is_resampled_by_slice_and_put_back(data, local_workers, cli, tmp_path):
    names = [("t2s", "t2s_gmseg_manual"), ("mt1", "mt1_seg"), ("mt0", "mt1_seg")]
    pairs = [[nibabel.load(data / SPINE / f"{name}.nii.gz") for name in pair] for pair in names]
    pairs = [(x, nibabel.Nifti1Image(np.uint8(y.get_fdata() > 0.5), x.affine)) for x, y in pairs]
    task = write_task(tmp_path / "Task77_Spine", pairs)
    result = cli("prepare", task, tmp_path / "out")
    spacings = np.array([x.header["pixdim"][3:0:-1].tolist() for x, _ in pairs])
    target = [np.percentile(spacings[:, 0], 10), *np.median(spacings[:, 1:], axis=0)]
    assert result["spacings"] == pytest.approx(target) and target[0] > 3 * target[1]
    assert_matches(task, tmp_path / "out", target, result["patch_size"])
    prediction, original = np.load(tmp_path / "out/case_0_y.npy"), task / "imagesTr/case_0.nii.gz"
    restored = ingest.to_nifti(prediction, original, prepared=tmp_path / "out")
    assert 0.7 < dice(restored.get_fdata(), pairs[0][1].get_fdata()) < 1


def test_ct_statistics_and_isotropic_resampling(data, local_workers, cli, tmp_path):
    folder = data / "msd/not_msd/totalsegmentator"
    ct, masks = (nibabel.load(folder / f"example_{n}.nii.gz") for n in ("ct_sm", "seg"))
    values, labels = ct.get_fdata(), masks.get_fdata() % 3
    pairs = [(nifti(values + n, s), nifti(labels, s)) for n, s in enumerate([(3, 3, 3), (4, 4, 5)])]
    task = write_task(tmp_path / "Organs", pairs, ["CT"], classes=3)
    result = cli("prepare", task, tmp_path / "out", "--patch-size", 32, 32, 200)
    inside = np.concatenate([values[labels > 0], values[labels > 0] + 1])
    expected = [*np.percentile(inside, [0.5, 99.5]), inside.mean(), inside.std()]
    assert list(result["ct"].values()) == pytest.approx(expected)
    assert_matches(task, tmp_path / "out", [4, 3.5, 3.5], [32, 32, 200], expected)


def test_a_4d_file_gives_channels(data, shared_ray, cli, tmp_path):
    image = nibabel.load(data / SPINE / "dmri.nii.gz")
    label = nibabel.Nifti1Image(np.uint8(image.get_fdata()[..., 0] > 500), image.affine)
    task = write_task(tmp_path / "Task05_Diffusion", [(image, label)], ["MRI"] * image.shape[3])
    cli("prepare", task, tmp_path / "out", "--patch-size", 8, 8, 8)
    assert_matches(task, tmp_path / "out", [3.6, 0.62, 0.62], [8, 8, 8])


ONES = np.ones((8, 9, 10))
SOME_NAN = np.where(np.arange(10) == 3, np.nan, ONES)


@pytest.mark.parametrize(
    ("image", "label", "message"),
    [
        (nifti(ONES), nifti(ONES[1:]), r"imagesTr/case_0.nii.gz and .*labelsTr/case_0.* in shape"),
        (nifti(ONES), nifti(ONES, (1, 1, 2)), "differ in spacing"),
        (nifti(ONES), nifti(ONES, (1, -1, 1)), "differ in orientation"),
        (nifti(SOME_NAN), nifti(ONES), "case_0.nii.gz has 72 NaN .* --nan-to-zero"),
        (nifti(ONES), nifti(5 * ONES), "labelsTr/case_0.nii.gz holds the value 5"),
        (nifti(np.stack([ONES] * 2, 3)), nifti(ONES), "has 2 channels"),
    ],
)
def test_bad_cases_are_named(local_workers, cli, tmp_path, image, label, message):
    task = write_task(tmp_path / "task", [(image, label)])
    with pytest.raises(ingest.SourceError, match=message):
        raise ingest.SourceError(cli("prepare", task, tmp_path / "out", status=1)["error"])
    assert not (tmp_path / "out/config.pkl").exists()


def test_odd_cases_and_changed_files(local_workers, cli, tmp_path):
    pairs = [(nifti(-ONES), nifti(0 * ONES)), (nifti(SOME_NAN), nifti(ONES))]
    task, out = write_task(tmp_path / "Task04_Odd", pairs), tmp_path / "out"
    (task / "imagesTr/._case_0.nii.gz").write_bytes(b"\0\5\26\7")
    cli("prepare", task, out, "--nan-to-zero", "--patch-size", 4, 4, 4)
    assert [np.load(out / f"case_{n}_x.npy").shape for n in (0, 1)] == [(10, 9, 8, 1)] * 2
    assert np.isfinite(np.load(out / "case_1_x.npy")).all()
    whole = (path := task / "labelsTr/case_1.nii.gz").read_bytes()
    path.write_bytes(whole[:-12])
    assert str(path) in cli("prepare", task, out, "--nan-to-zero", status=1)["error"]
    nibabel.save(nifti(0 * ONES), path)
    assert cli("prepare", task, out, "--nan-to-zero")["written"] == 1
    assert not np.load(out / "case_1_y.npy").any()
    assert "only read" in cli("prepare", task, task, status=2)["error"]


def varied_task(folder, scale=1, modality="MRI"):
    voxels = scale * np.arange(1.0, 721).reshape(8, 9, 10)
    return write_task(folder, [(nifti(voxels), nifti(voxels > 300))] * 2, [modality])


@pytest.mark.parametrize("name", ["config.pkl", "case_1_y.npy"])
def test_a_file_that_the_user_changed_is_kept(cli, tmp_path, name):
    task, out = varied_task(tmp_path / "task"), tmp_path / "out"
    cli("prepare", task, out)
    (out / name).write_bytes(b"mine")
    assert cli("prepare", task, out)["written"] == 0
    varied_task(task, 2)
    assert f"{name} exists" in cli("prepare", task, out, status=2)["error"]
    assert (out / name).read_bytes() == b"mine" and (out / "case_0_x.npy").exists()
    assert cli("prepare", task, out, "--overwrite")["written"] == 2
    assert len(ingest.open(out)) == 2


def test_anothers_config_is_kept(cli, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "config.pkl").write_bytes(b"mine")
    assert "--overwrite" in cli("prepare", varied_task(tmp_path / "task"), out, status=2)["error"]
    assert (out / "config.pkl").read_bytes() == b"mine"


def test_another_modality_makes_everything_anew(cli, tmp_path):
    task, out = varied_task(tmp_path / "Task03_Kidney"), tmp_path / "out"
    for mode in ("val", "train"):
        cli("prepare", task, out, "--mode", mode)
    description = task / "dataset.json"
    description.write_text(description.read_text().replace("MRI", "CT"))
    result = cli("prepare", task, out)
    assert result["written"] == 2
    assert result["ct"]["mean"] == pytest.approx(510.5)  # of 301 to 720, not the liver's
    with pytest.raises(ingest.SourceError, match="unfinished"):
        ingest.open(out / "val")
    assert cli("prepare", task, out, "--mode", "val")["written"] == 2
    assert cli("prepare", task, out, "--dim", 2, "--overwrite")["written"] == 2
    assert logging.getLogger("nibabel.global").level != logging.CRITICAL


@pytest.mark.slow
def test_a_killed_preparation_goes_on(data, shared_ray, tmp_path):
    task = data / "msd/Task04_Hippocampus"
    killed(
        lambda: len([*tmp_path.glob("*_y.npy")]) > 3,
        "prepare",
        task,
        tmp_path,
        RAY_ADDRESS=shared_ray,
    )
    with pytest.raises(ingest.SourceError, match="unfinished"):
        ingest.open(tmp_path)
    assert 0 < command("prepare", task, tmp_path, RAY_ADDRESS=shared_ray)["written"] < 57
    assert_matches(task, tmp_path, [1, 1, 1], [40, 56, 40])
