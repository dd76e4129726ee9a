"""Tasks as nnU-Net lays them out, and NIfTI headers whose two affines disagree."""

import json

import nibabel
import numpy as np
import pytest

import ingest

RNG = np.random.default_rng(0)
CT, PET = RNG.integers(1, 500, (8, 8, 8)), RNG.integers(1000, 9000, (8, 8, 8))
LABELS = RNG.integers(0, 3, (8, 8, 8))
PLAIN, FLIPPED, COARSE = np.eye(4), np.diag([-1, 1, 1, 1]), np.diag([2, 2, 2, 1])
V1 = {
    "modality": {"0": "PET", "1": "CT"},
    "labels": {"0": "background", "1": "organ", "2": "tumour"},
    "training": [{"image": "./imagesTr/c_1.nii.gz", "label": "./labelsTr/c_1.nii.gz"}],
    "test": ["./imagesTs/t.nii.gz"],
}
V2 = {
    "channel_names": {"1": "CT", "0": "PET"},
    "labels": {"background": 0, "tumour": 2, "organ": 1, "both": [1, 2]},
    "numTraining": 1,
    "file_ending": ".nii.gz",
}


def write_task(folder, description, image=(PLAIN, PLAIN), label=(PLAIN, PLAIN)):
    """With each file's sform and qform."""
    files = {"labelsTr/c_1": (LABELS, label)}
    for case in "imagesTr/c_1", "imagesTs/t":
        files |= {f"{case}_0000": (PET, image), f"{case}_0001": (CT, image)}
    for name, (voxels, (sform, qform)) in files.items():
        volume = nibabel.Nifti1Image(voxels.astype("i2"), None)
        volume.set_qform(qform, 1)
        volume.set_sform(sform, int(sform is not None))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        volume.to_filename(folder / f"{name}.nii.gz")
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


@pytest.mark.parametrize("description", [V1, V2], ids=["v1", "v2"])
def test_a_file_for_each_channel(cli, tmp_path, description):
    task, out = write_task(tmp_path / "task", description), tmp_path / "out"
    cli("prepare", task, out)
    assert np.array_equal(np.load(out / "c_1_y.npy")[..., 0], LABELS.T)
    inside = CT[LABELS > 0]
    ct = (CT.clip(*np.percentile(inside, [0.5, 99.5])) - inside.mean()) / inside.std()
    expected = np.stack([(PET.T - PET.mean()) / PET.std(), ct.T], axis=3)
    assert np.allclose(np.load(out / "c_1_x.npy"), expected, atol=1e-4)
    assert cli("prepare", task, out, "--mode", "test")["cases"] == 1
    assert ingest.open(out).classes == ["background", "organ", "tumour"]
    (task / "imagesTr/c_1_0001.nii.gz").unlink()
    assert "has 1 channels" in cli("prepare", task, out, status=1)["error"]


@pytest.mark.parametrize(
    ("image", "label", "spacings"),
    [
        ((COARSE, PLAIN), (COARSE, PLAIN), {"sform": 2, "qform": 1}),
        ((FLIPPED, PLAIN), (PLAIN, PLAIN), {"qform": 1}),
        ((PLAIN, PLAIN), (PLAIN, FLIPPED), {"sform": 1}),
        ((FLIPPED, PLAIN), (None, PLAIN), {None: 1, "qform": 1}),
        ((FLIPPED, PLAIN), (FLIPPED, PLAIN), {None: 1, "sform": 1, "qform": 1}),
    ],
)
def test_sform_and_qform(cli, tmp_path, image, label, spacings):
    task = write_task(tmp_path / "task", V2, image, label)
    for form in (None, "sform", "qform"):
        out, flags = tmp_path / str(form), ["--affine", form] if form else []
        result = cli("prepare", task, out, *flags, status=int(form not in spacings))
        if form not in spacings:
            assert "--affine" in result["error"] and "c_1" in result["error"]
            continue
        assert result["spacings"] == [spacings[form]] * 3
        original = task / "imagesTr/c_1_0000.nii.gz"
        back = ingest.to_nifti(np.load(out / "c_1_y.npy"), original, prepared=out)
        assert np.array_equal(back.dataobj, LABELS)
        assert np.allclose([back.get_sform(), back.get_qform()], image)
