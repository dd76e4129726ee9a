"""Small files of annotations that would take gigabytes or hours are refused by their limit."""

import json

import pytest
from PIL import Image

import ingest
from ingest.sources.discovery import location
from tests.support.layouts import write

ALIASES = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"a{i}: &a{i} [{','.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 11)
)


def coco(root, objects, sides=(480, 640)):
    Image.new("1", sides[::-1]).save(root / "a.png")
    common = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 20, 20]}
    file = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "x"}]}
    return write(
        root, {"coco.json": json.dumps(file | {"annotations": [common | o for o in objects]})}
    )


@pytest.mark.parametrize(
    "polygons, count, sides, message",
    [
        ([[0, 0, 639, 9] * 10_000], 1, (480, 640), "limit of 8,388,608 pixels"),
        ([[0, 0, 639, 9] * 1000], 10, (480, 640), "limit of 8,388,608 pixels"),
        ([[0, 0, 2, 0, 2, 2]] * 5000, 1, (480, 640), "limit of 4,096 polygons"),
        ([[0, 0, 2, 0, 2, 2]], 2000, (1000, 1000), "2,000 masks of 1000×1000.*2.00 GB"),
    ],
)
def test_masks(tmp_path, polygons, count, sides, message):
    source = ingest.open(coco(tmp_path, [{"segmentation": polygons}] * count, sides), masks=True)
    with pytest.raises(ingest.SampleError, match=message):
        source[0]


def test_many_masks_fit_once_they_are_resized(tmp_path):
    objects = [{"segmentation": [[0, 0, 20, 0, 20, 20]]}] * 130
    source = ingest.open(coco(tmp_path, objects, (2500, 4000)), masks=True)
    recipe = ingest.Recipe([ingest.transforms.Resize((25, 40))])
    (batch,) = ingest.Loader(source, recipe, batch_size=1, pool=ingest.Pool(workers=0))
    assert batch["masks"][0].shape == (130, 25, 40)


@pytest.mark.parametrize("others, points", [(0, 5000), (6000, 4000)])
def test_keypoints(tmp_path, others, points):
    with pytest.raises(ingest.SourceError, match=r"coco\.json.*limit of 4,096"):
        ingest.open(
            coco(tmp_path, [{}] * others + [{"keypoints": [0] * 3 * points}]), keypoints=True
        )


@pytest.mark.parametrize(
    "more", [ALIASES, "kpt_shape: [2000000000, 3]", "z: " + "[" * 100 + "]" * 100], ids=len
)
def test_yaml(tmp_path, more):
    write(tmp_path, "images/a.png", {"data.yaml": f"train: images\nnames: [x]\n{more}"})
    with pytest.raises(ingest.SourceError, match=r"data\.yaml.*the limit"):
        ingest.open(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "<annotation><size><height>inf</height></size></annotation>",
        '<!DOCTYPE a [<!ENTITY e0 "xxxxxxxx">'
        + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
        + "]><annotation>&e10;</annotation>",
    ],
    ids=len,
)
def test_xml(tmp_path, text):
    with pytest.raises(ingest.SourceError, match=r"a\.xml cannot be read"):
        ingest.open(write(tmp_path, "a.png", {"a.xml": text}))


def test_yolo_lists_its_label_folders_once(tmp_path, monkeypatch):
    for n in range(100):
        write(tmp_path, f"images/{n}/a.png", {f"labels/{n}/a.txt": "0 .5 .5 .2 .2"})
    listed, entries_of = [], location.entries_of
    monkeypatch.setattr(location, "entries_of", lambda *a: listed.append(a[1]) or entries_of(*a))
    assert len(ingest.open(tmp_path)) == 100
    assert max(map(listed.count, listed)) < 5
