"""What labelling tools export, laid out as their own writers do."""

import base64
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import ingest
from ingest.sources.discovery import walk
from tests.support.exports import (
    BOX,
    LINE,
    VOC,
    as_coco,
    as_cvat,
    as_labelimg,
    as_labelme,
    as_open_images,
    as_roboflow,
    as_table,
    coco,
    cvat,
    cvat_shape,
)
from tests.support.layouts import labels_of, names_of, write
from tests.support.scenes import (
    NAMES,
    POINTS,
    assert_is_the_scenes,
    outline,
    points,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)


def objects_of(source, i=0):
    sample = source[i]
    names = [source.classes[label] for label in sample["box_labels"]]
    return [*zip(names, sample["boxes"].round(3).tolist(), strict=True)]


@pytest.mark.parametrize("kind", ["box", "turned", "mask", "polygons"])
def test_cvat(tmp_path, kind):
    images = "".join(
        f'<image name="{name}" width="{width}" height="{height}">'
        f"{''.join(cvat_shape(kind, NAMES[label], box) for label, *box in objects)}</image>"
        for name, (height, width), objects in write_images(tmp_path / "images")
    )
    write(tmp_path, {"annotations.xml": cvat(images)})
    source = ingest.open(tmp_path, masks=kind in ("mask", "polygons"))
    assert (source.format, source.classes) == ("cvat", NAMES)
    assert_is_the_scenes(source)


def test_cvat_project_with_subsets_and_a_mask_along_rows(tmp_path):
    mask = '<mask label="red" rle="0, 4, 2" left="1" top="2" width="3" height="2"/>'
    images = f'<image name="a.png" subset="Train"/><image name="a.png" subset="Test">{mask}</image>'
    write(tmp_path, "images/Train/a.png", "images/Test/a.png", {"annotations.xml": cvat(images)})
    assert ingest.splits(tmp_path) == ["Test", "Train"]
    assert objects_of(ingest.open(tmp_path, split="train")) == []
    found = ingest.open(tmp_path, split="test", masks=True)[0]["masks"][0]
    assert found[2:].tolist() == [[0, 1, 1, 1], [0, 1, 0, 0]] and not found[:2].any()


def test_cvat_skeletons_and_tags(tmp_path):
    places = ('points="1,1"', 'points="3,2" occluded="1"', 'points="2,3" outside="1"')
    parts = "".join(f'<points label="{n}" {p}/>' for n, p in zip(POINTS, places, strict=True))
    pose = f'<image name="a.png"><skeleton label="red">{parts}</skeleton></image>'
    source = ingest.open(write(tmp_path / "a", "a.png", {"a.xml": cvat(pose)}), keypoints=True)
    assert source[0]["keypoints"].tolist() == [[[1, 1, 2], [3, 2, 1], [0, 0, 0]]]
    flipped = ingest.Recipe([ingest.transforms.RandomHorizontalFlip(1)])(source[0])
    assert flipped["keypoints"].tolist() == [[[3, 1, 2], [0, 0, 0], [1, 2, 1]]]
    tag = '<image name="a.png"><tag label="blue"/></image>'
    assert labels_of(ingest.open(write(tmp_path / "b", "a.png", {"a.xml": cvat(tag)}))) == ["blue"]


def labelme_shape(kind, x0, y0, x1, y1):
    if kind == "mask":
        Image.new("L", (x1 - x0, y1 - y0), 1).save(file := io.BytesIO(), "PNG")
        mask = base64.b64encode(file.getvalue()).decode()
        return {"points": [[x0, y0], [x1 - 1, y1 - 1]], "mask": mask}
    corners = np.reshape(outline(x0, y0, x1, y1), (4, 2))
    return {"points": (corners if kind == "polygon" else corners[[1, 3]]).tolist()}


@pytest.mark.parametrize(
    "kind, images, notes",
    [("rectangle", "", ""), ("polygon", "images", "labels"), ("mask", "a", "a")],
)
def test_labelme(tmp_path, kind, images, notes):
    for name, (height, width), objects in write_images(tmp_path / images):
        shapes = [
            {"label": NAMES[label], "shape_type": kind, **labelme_shape(kind, *box)}
            for label, *box in objects
        ]
        file = {"flags": {}, "shapes": shapes, "imageHeight": height, "imageWidth": width}
        write(tmp_path / notes, {f"{name[:-4]}.json": json.dumps(file)} if shapes else {})
    assert_is_the_scenes(ingest.open(tmp_path, masks=True))


def test_labelme_circles_and_flags(tmp_path):
    circle = {"label": "a", "shape_type": "circle", "points": [[2, 2], [2.6, 2.8]]}
    write(tmp_path / "a", "0.png", {"0.json": json.dumps({"shapes": [circle]})})
    assert objects_of(ingest.open(tmp_path / "a")) == [("a", [1, 1, 3, 3])]
    for n, name in enumerate("yx"):
        flags = {"flags": {"x": name == "x", "y": name == "y"}, "shapes": []}
        write(tmp_path / "b", f"{n}.png", {f"{n}.json": json.dumps(flags)})
    assert labels_of(ingest.open(tmp_path / "b")) == ["y", "x"]


@pytest.mark.parametrize(
    "header, row, options",
    [
        ("filename,width,height,class,xmin,ymin,xmax,ymax", "{f},{W},{H},{c},{x},{y},{X},{Y}", {}),
        (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name",
            "{c},{x},{y},{w},{h},{f}",
            {},
        ),
        ("ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf", "{s},{c},{u},{U},{v},{V},0", {}),
        ("image_id,x,y,width,height,label", "{s},{x},{y},{w},{h},{c}", {}),
        ("image_id,width,height,bbox,class", '{s},{W},{H},"[{x}, {y}, {w}, {h}]",{c}', {}),
        (
            "file;kind;x1;y1;x2;y2",
            "{f};{c};{x},0;{y},00;{X};{Y}",
            {"label": "kind", "box_format": "xyxy"},
        ),
        ("", "{f},{x},{y},{X},{Y},{c}", {"box_format": "xyxy"}),
    ],
)
def test_a_table_with_a_row_for_each_box(tmp_path, header, row, options):
    rows = []
    for name, (height, width), objects in write_images(tmp_path / "data/photos"):
        image = {"f": name, "s": name[:-4], "W": width, "H": height}
        if not objects:
            blank = row.format(**image, **dict.fromkeys("cxyXYwhuUvV", ""))
            rows.append((0, blank.replace('"[, , , ]"', "").replace(";,0;,00", ";;")))
        for at, (label, x, y, right, bottom) in enumerate(objects):
            box = {"x": x, "y": y, "X": right, "Y": bottom, "w": right - x, "h": bottom - y}
            shares = {"u": x / width, "U": right / width, "v": y / height, "V": bottom / height}
            rows.append((at, row.format(c=NAMES[label], **image, **box, **shares)))
    lines = [line for _, line in sorted(rows, key=lambda row: row[0])]  # an image's rows lie apart
    write(tmp_path, "data/icons/0.png", {"boxes.csv": "\n".join([header, *lines])})
    assert_is_the_scenes(ingest.open(tmp_path, **options))
    assert len(ingest.open(tmp_path / "boxes.csv", **options | {"label": False})) == 12


def test_hugging_face_folder_with_objects(tmp_path):
    rows = []
    for name, _, objects in write_images(tmp_path / "train"):
        found = {"bbox": [box for _, *box in objects], "category": [NAMES[o[0]] for o in objects]}
        found["keypoints"] = [points(*box) for box in found["bbox"]]
        rows.append(json.dumps({"file_name": name, "objects": found}))
    write(tmp_path, {"train/metadata.jsonl": "\n".join(rows)})
    assert_is_the_scenes(ingest.open(tmp_path, split="train", box_format="xyxy", keypoints=True))


def test_a_table_with_a_column_for_each_class(tmp_path):
    write(
        tmp_path / "train",
        "a.png",
        "b.png",
        {"_classes.csv": "filename, x, y\na.png, 1, 0\nb.png, 1, 1"},
    )
    write(tmp_path / "valid", "a.png", {"_classes.csv": "filename, z, y\na.png, 0, 1"})
    train, val = (ingest.open(tmp_path, split=split) for split in ("train", "val"))
    assert train.classes == val.classes == [*"xyz"]
    assert (labels_of(train), labels_of(val)) == ([[1, 0, 0], [1, 1, 0]], [[0, 1, 0]])


@pytest.mark.parametrize("table", ["train.csv", "annotations/train.csv"])
def test_a_table_far_from_its_images(tmp_path, table):
    write(tmp_path, "data/v1/test/c.png", "data/v1/train/a.png", {table: "id,label\na,x"})
    source = ingest.open(tmp_path, split="train")
    assert (names_of(source, tmp_path), labels_of(source)) == (["data/v1/train/a.png"], ["x"])


def test_a_list_with_several_classes_on_some_lines(tmp_path):
    path = write(tmp_path, "a.png", "b.png", {"list.txt": "a.png 4 0\nb.png 0"}) / "list.txt"
    with pytest.raises(ingest.SourceError, match="tags=' '"):
        ingest.open(path)
    assert labels_of(ingest.open(path, tags=" ")) == [[1, 1], [1, 0]]


YOLO = {
    "LabelImg": ["a.png", {"a.txt": LINE.replace("\n", "\r") * 2, "classes.txt": "ant\nbee\n"}],
    "Roboflow's Darknet": [
        "train/a.png",
        {"train/a.txt": LINE, "train/_darknet.labels": "ant\nbee"},
    ],
    "names above the splits": ["train/a.png", {"train/a.txt": LINE, "classes.txt": "ant\nbee"}],
    "CVAT's Darknet": [
        "obj_train_data/a.png",
        {"obj_train_data/a.txt": LINE, "train.txt": "data/obj_train_data/a.png\n"},
        {"obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n"},
        {"obj.names": "ant\nbee\n"},
    ],
    "Darknet's lists alone": [
        *("obj/a.png", "obj/b.png", {"obj/a.txt": LINE, "obj.names": "ant\nbee"}),
        {"train.txt": "C:\\darknet\\data\\obj\\a.png", "test.txt": "data/obj/b.png"},
    ],
    "CVAT's Ultralytics": [
        *(
            "images/day 1/a.png",
            {"labels/day 1/a.txt": LINE, "day 1.txt": "data/images/day 1/a.png"},
        ),
        {"data.yaml": "day 1: day 1.txt\nnames: {0: ant, 1: bee}\npath: ."},
    ],
    "capitals, and another machine": [
        *("images/Train/a.png", {"Labels/Train/a.txt": LINE}),
        {"data.yaml": "Train: /content/set/images/Train\nNames: [ant, bee]"},
    ],
    "unusual keys for splits and names": [
        *("images/x/a.png", "images/w/b.png", {"labels/x/a.txt": LINE}),
        {"data.yaml": "train_path: images/x\nclasses: [ant, bee]"},
    ],
    "Darknet's VOC": ["JPEGImages/a.png", {"labels/a.txt": LINE, "voc.names": "ant\nbee"}],
    "other keys": ["images/a.png", {"labels/a.txt": LINE, "set.yml": "class_names: [ant, bee]"}],
    "images twice in a path": [
        *("images/train/farm/images/a.png", {"labels/train/farm/images/a.txt": LINE}),
        {"data.yaml": "train: images/train\nnames: [ant, bee]"},
    ],
}


@pytest.mark.parametrize("layout", YOLO)
def test_yolo_layouts(tmp_path, layout):
    splits = ingest.splits(write(tmp_path, *YOLO[layout]))
    source = ingest.open(tmp_path, split=max(splits, default=None))
    assert (len(source), source.classes) == (1, ["ant", "bee"])
    assert objects_of(source) == [("bee", [1, 1, 3, 3])]


@pytest.mark.parametrize(
    "settings, line, message",
    [
        ("nc: 3\n", LINE, "nc says 3"),
        ("", "0 .5 .5 .4 .4 .4 .4 2 .6 .6 2", "kpt_shape"),
        ("", "0 .5 .5 .4 .4 .4 .4 1 .6 .6 1", "kpt_shape"),
        ("", "0 .5 .5 .4 .4 .4 .4 .6 .6 .5 .5", "kpt_shape"),
    ],
)
def test_yolo_that_would_be_misread(tmp_path, settings, line, message):
    description = f"train: images\nnames: [ant bee, cow]\n{settings}"
    write(tmp_path, "images/a.png", {"labels/a.txt": line, "data.yaml": description})
    with pytest.raises(ingest.SourceError, match=message):
        ingest.open(tmp_path)


def test_polygons_of_four_points_are_no_poses(tmp_path):
    assert_is_the_scenes(ingest.open(write_yolo(tmp_path, "polygons")))


@pytest.mark.parametrize(
    "kind", [as_coco, as_roboflow, as_cvat, as_labelimg, as_labelme, as_table, as_open_images]
)
def test_splits_share_one_class_map(tmp_path, kind):
    files = kind("train", ["ant", "bee", "cow"]) | kind("val", ["dog", "cow"])
    write(tmp_path, *(name if text is None else {name: text} for name, text in files.items()))
    train, val = (ingest.open(tmp_path, split=split) for split in ("train", "val"))
    assert train.classes == val.classes == ["ant", "bee", "cow", "dog"]
    assert objects_of(val)[-1] == objects_of(train)[-1] == ("cow", [1, 1, 3, 3])


@pytest.mark.parametrize("heading", ["insects", "bee"])
def test_roboflows_heading_among_the_categories(tmp_path, heading):
    write(tmp_path, "a.png", {"_annotations.coco.json": coco({0: heading, 1: "bee", 2: "wasp"}, 1)})
    for classes, label in (None, 1), (ingest.open(tmp_path).classes, 1), (["bee", "wasp"], 0):
        assert ingest.open(tmp_path, classes=classes)[0]["box_labels"].tolist() == [label]


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": None, "segmentation": [[1, 1, 3, 1, 3, 2]]},
        {"bbox": [], "segmentation": {"size": [4, 4], "counts": [5, 1, 3, 1, 6]}},
        {"bbox": [0, 0, 0, 0], "keypoints": [1, 1, 2, 0, 0, 0, 3, 2, 1]},
        {"bbox": [1.5, 0.5, 1, 2], "attributes": {"rotation": 90.0}},
        {"bbox": [1, 1, 2, 1], "area": float("nan"), "note": 'a "NaN"'},
    ],
)
def test_what_stands_for_cocos_box(tmp_path, fields):
    write(tmp_path, "a.png", {"coco.json": coco({1: "NaN"}, **fields)})
    assert objects_of(ingest.open(tmp_path)) == [("NaN", [1, 1, 3, 2])]


def test_coco_with_a_class_for_each_image(tmp_path):
    text = coco({1: "ant", 2: "bee"}).replace(', "bbox": [1, 1, 2, 2]', "")
    assert labels_of(ingest.open(write(tmp_path, "a.png", {"labels.json": text}))) == ["bee"]


def test_label_studios_coco(tmp_path):
    def as_uploaded(index):
        for image in index["images"]:
            image["file_name"] = f"..\\..\\studio\\media\\upload\\4\\{image['file_name']}"

    assert_is_the_scenes(ingest.open(write_coco(tmp_path, as_uploaded, "images", "result.json")))


def test_voc_in_subfolders(tmp_path):
    assert_is_the_scenes(ingest.open(write_voc(tmp_path, "JPEGImages/a/b", "Annotations/a/b")))
    write(tmp_path, {"ImageSets/Main/train.txt": "a/b/101\na/b/107"})
    assert_is_the_scenes(ingest.open(tmp_path), [1, 7])


@pytest.mark.parametrize(
    "shape",
    [
        "<robndbox><cx>2</cx><cy>1.5</cy><w>1</w><h>2</h><angle>1.5707963</angle></robndbox>",
        "<bndbox><xmin>2.5</xmin><ymin>1.5</ymin><xmax>2.5</xmax><ymax>2.5</ymax></bndbox>"
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
    ],
)
def test_rotated_boxes_in_voc(tmp_path, shape):
    source = ingest.open(write(tmp_path, "a.png", {"a.xml": VOC.format("a", shape)}))
    assert objects_of(source) == [("a", [1, 1, 3, 2])]


def test_a_folder_of_unlabelled_tests_is_no_class(tmp_path):
    write(tmp_path, "train/cat/0.png", "train/dog/0.png", "test/all/0.png")
    assert ingest.open(tmp_path, split="train").classes == ["cat", "dog"]
    assert "label" not in ingest.open(tmp_path, split="test").schema


@pytest.mark.parametrize(
    "files",
    [
        ["a b/0.png", "a\xa0b/1.png"],
        ["0.png", "1.png", {"a.csv": "path,label\n0.png,a\xa0b\n1.png,a\xa0b"}],
        ["0.png", "1.png", {"a.csv": "path,label\n0.png,a b\n1.png,a\xa0b"}],
        ["0.png", "1.png", {"0.xml": VOC.format("a b", BOX), "1.xml": VOC.format("a\xa0b", BOX)}],
    ],
)
def test_a_no_break_space_makes_no_class(tmp_path, files):
    source = ingest.open(write(tmp_path, *files))
    assert (source.classes, [*np.ravel(source[1].get("label", source[1].get("box_labels")))]) == (
        ["a b"],
        [0],
    )


ACCENTS = {
    "yaml": {"data.yaml": "train: list.txt\nnames: [a, café]", "list.txt": "é.png", "é.txt": LINE},
    "coco": {"coco.json": coco({1: "café"}, name="é.png")},
    "voc": {"é.xml": VOC.format("café", BOX)},
    "csv": {"a.csv": "path,label\né.png,café"},
}


@pytest.mark.parametrize("kind", ACCENTS)
def test_text_in_another_encoding(tmp_path, kind):
    write(tmp_path, "é.png", {name: text.encode("cp1252") for name, text in ACCENTS[kind].items()})
    with pytest.raises(ingest.SourceError, match="encoding='cp1252'"):
        ingest.open(tmp_path)
    assert ingest.open(tmp_path, encoding="cp1252").classes[-1] == "café"


def test_xml_that_declares_its_encoding(tmp_path):
    text = '<?xml version="1.0" encoding="gb2312"?>' + VOC.format("蜜蜂", BOX)
    assert ingest.open(write(tmp_path, "a.png", {"a.xml": text.encode("gb2312")})).classes == [
        "蜜蜂"
    ]


@pytest.mark.slow
def test_accents_under_an_ascii_locale(tmp_path):
    roots = [write(tmp_path / kind, "é.png", files) for kind, files in ACCENTS.items()]
    code = "import sys, ingest\nfor s in map(ingest.open, sys.argv[1:]):"
    code += " s[0]; print(ascii(s.classes[-1]))"
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", code, *roots], env=locale, capture_output=True)
    assert done.stdout.decode().split() == [ascii("café")] * len(roots), done.stderr


def test_heic_is_listed_unless_it_repeats_a_jpeg(tmp_path, monkeypatch):
    write(tmp_path, "a/0.HEIC", "a/0.jpg", "b/1.HEIC")
    assert names_of(ingest.open(tmp_path), tmp_path) == ["a/0.jpg", "b/1.HEIC"]
    monkeypatch.setattr(walk, "_reads_heic", bool)
    with pytest.raises(ingest.SourceError, match=r"1 HEIC images.*ray-ingest\[heic\]"):
        ingest.open(tmp_path)


def test_check_lists_the_files_that_no_split_uses(tmp_path, cli):
    files = {"data.yaml": "train: train.txt\nnames: [ant, bee]", "train.txt": "images/a.png"}
    files |= {"labels/a.txt": LINE, "labels/b.txt": LINE, "hyp.yaml": "lr: 1", "LICENSE": ""}
    write(tmp_path, "images/a.png", "images/b.png", ".hidden/c.png", files)
    assert cli("check", tmp_path)["unused"] == {
        ".txt files": ["labels/b.txt"],
        ".yaml files": ["hyp.yaml"],
        "files without an ending": ["LICENSE"],
        "images": ["images/b.png"],
    }


@pytest.mark.parametrize("name", ["coco", "yolo", "tfds/cifar_sample", "mds/ade20k"])
def test_published_datasets_leave_no_samples_unused(data, name):
    from ingest.storage.documents import recording
    from ingest.tools.checker.unused import unused_files

    with recording() as read:
        sources = [ingest.open(data / name, split=split) for split in ingest.splits(data / name)]
    unused = [n for names in unused_files(str(data / name), sources, read).values() for n in names]
    kinds = ("captions", "person_keypoints") if name == "coco" else ()
    assert unused == [
        f"annotations/{kind}_{s}2017.json" for kind in kinds for s in ("train", "val")
    ]


def test_a_readme_among_labelmes_files_is_no_yolo_label(tmp_path):
    shapes = json.dumps({"shapes": [{"label": "ant", "points": [[1, 1], [3, 1], [3, 3]]}]})
    write(tmp_path, "images/a.png", {"labels/a.json": shapes, "labels/README.txt": "By hand."})
    assert objects_of(ingest.open(tmp_path)) == [("ant", [1, 1, 3, 3])]
