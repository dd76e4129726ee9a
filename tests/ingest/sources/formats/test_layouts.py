"""Datasets laid out as they are published open as their makers meant, or say why not."""

import io
import json
import re

import numpy as np
import pytest

import ingest
from tests.support.helpers import stored
from tests.support.layouts import labels_of, names_of, parquet, png, tar, write
from tests.support.writers import hugging_face


def devkit():
    from scipy.io import savemat

    synsets = np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    return {f"ILSVRC2012_devkit_t12/data/{name}": data for name, data in files.items()}


VAL = [f"ILSVRC2012_val_0000000{n}" for n in (1, 2)]


@pytest.mark.parametrize(
    "answers",
    [
        devkit,
        lambda: {"ILSVRC2012_devkit_t12.tar.gz": tar(devkit(), "w:gz")},
        lambda: {"imagenet_2012_validation_synset_labels.txt": "n02\nn01\n"},
        lambda: {"LOC_val_solution.csv": f"ImageId,P\n{VAL[1]},n01 1 2 3 4\n{VAL[0]},n02 1 2 3 4"},
    ],
)
def test_imagenets_flat_validation(tmp_path, answers):
    write(tmp_path, *(f"train/n0{n}/x.JPEG" for n in range(3)), answers())
    write(tmp_path, *(f"val/{name}.JPEG" for name in VAL))
    for source in ingest.open(tmp_path, split="val"), ingest.open(tmp_path / "val"):
        assert stored(source)["label"] == [2, 1]
        assert source.classes == ingest.open(tmp_path, split="train").classes


def pair(image, label_map, value):
    return {image: png(), label_map: png(value)}


CITY = "leftImg8bit/val/bonn/bonn_0_1_leftImg8bit.png", "gtFine/val/bonn/bonn_0_1_gtFine_"
# For each: its files, and for arguments of `open`, the labels.
LAYOUTS = {
    "Kaggle's ImageNet": (
        [
            *(f"ILSVRC/Data/CLS-LOC/{n}.JPEG" for n in ("train/n01/a", "train/n02/b", "val/v")),
            {"ILSVRC/Annotations/CLS-LOC/val/v.xml": "<a/>", "LOC_train_solution.csv": "ImageId"},
            {"LOC_val_solution.csv": "ImageId,PredictionString\nv,n02 1 2 3 4"},
        ],
        [({"split": "train"}, ["n01", "n02"]), ({"split": "val"}, ["n02"])],
    ),
    "Tiny ImageNet in its archive's folder": (
        [
            *(f"tiny/{n}.JPEG" for n in ("train/n1/images/a", "train/n2/images/b")),
            *("tiny/val/images/v.JPEG", "tiny/test/images/t.JPEG"),
            {"tiny/val/val_annotations.txt": "v.JPEG\tn2\t0\t0\t9\t9", "tiny/wnids.txt": "n2\nn1"},
        ],
        [({"split": "train"}, ["n1", "n2"]), ({"split": "val"}, ["n2"])],
    ),
    "Food-101": (
        [
            *(f"images/{n}.jpg" for n in ("pie/1", "pie/2", "soup/3")),
            {"meta/train.txt": "soup/3\npie/1\n", "meta/test.txt": "pie/2\n"},
        ],
        [({"split": "train"}, ["pie", "soup"]), ({"split": "test"}, ["pie"])],
    ),
    "DTD": (
        ["images/dotted/1.jpg", "images/lined/2.jpg", {"labels/val1.txt": "lined/2.jpg\n"}],
        [({"split": "val1"}, ["lined"])],
    ),
    "CUB": (
        [
            *("images/001.Auk/a.jpg", "images/002.Tern/b.jpg", {"parts/parts.txt": "1 back"}),
            {"images.txt": "1 001.Auk/a.jpg\n2 002.Tern/b.jpg", "train_test_split.txt": "1 0\n2 1"},
        ],
        [({"split": "train"}, ["002.Tern"]), ({"split": "test"}, ["001.Auk"])],
    ),
    "splits named after the dataset": (
        ["cars_train/a/0.jpg", "cars_train/b/0.jpg", "cars_test/b/0.jpg"],
        [({"split": "test"}, ["b"])],
    ),
    "a Hugging Face image folder": (
        [
            *("data/train/a.png", "data/train/b.png", "data/test/c.png", {"README.md": ""}),
            {"data/train/metadata.csv": "file_name,label\na.png,x\nb.png,y"},
            {"data/test/metadata.csv": "file_name,label\nc.png,y"},
        ],
        [({"split": "train"}, ["x", "y"]), ({"split": "test"}, ["y"])],
    ),
    "metadata in Parquet": (
        ["a.png", {"metadata.parquet": parquet({"file_name": ["a.png"], "label": [3]})}],
        [({}, [3])],
    ),
    "a configuration with a folder for each split": (
        [
            {f"default/{split}/0000.parquet": parquet({"image": [png()], "label": [label]})}
            for label, split in enumerate(["train", "validation"])
        ],
        [({"split": "train"}, [0]), ({"split": "val"}, [1])],
    ),
    "img2dataset": (
        [
            {"00000.tar": tar({"0.jpg": png(), "0.json": b'{"score": 0.5}'})},
            {"00000.parquet": parquet({"key": ["0"]}), "00000_stats.json": "{}"},
        ],
        [({"label": "json.score"}, [0.5])],
    ),
    "timm's shards": (
        [
            {f"{n}.tar": tar({"0.jpg": png(), "0.cls": b"%d" % n}) for n in range(2)},
            {
                "_info.json": json.dumps(
                    {
                        "splits": {
                            split: {"filenames": [f"{n}.tar"], "num_samples": 1}
                            for n, split in enumerate(["train", "validation"])
                        }
                    }
                )
            },
        ],
        [({"split": "train"}, [0]), ({"split": "val"}, [1])],
    ),
    "Pascal VOC": (
        [
            *(
                pair(f"VOC2012/JPEGImages/{n}.jpg", f"VOC2012/SegmentationClass/{n}.png", n)
                for n in (1, 2)
            ),
            *("VOC2012/JPEGImages/3.jpg", {"VOC2012/ImageSets/Segmentation/val.txt": "2\r\n"}),
        ],
        [({"split": "val"}, [2])],
    ),
    "Cityscapes": (
        [
            CITY[0],
            {
                f"{CITY[1]}{k}.png": png(n)
                for n, k in enumerate(["color", "labelIds", "labelTrainIds"])
            },
        ],
        [
            ({"split": "val"}, [1]),
            ({"split": "val", "label": "labelTrainIds"}, [2]),
            ({"at": "leftImg8bit/val"}, [1]),
        ],
    ),
    "Carvana": (
        [pair("train/a_01.jpg", "train_masks/a_01_mask.gif", 1), "test/b.jpg"],
        [({"split": "train"}, [1])],
    ),
    "CamVid": (
        [pair("train/a.png", "trainannot/a.png", 1), pair("val/b.png", "valannot/b.png", 2)],
        [({"split": "val"}, [2])],
    ),
    "DRIVE": (
        [pair("images/21_training.tif", "1st_manual/21_manual1.gif", 1)],
        [({}, [1])],
    ),
    "maps among their images": (
        [pair(f"case{n}/7.tif", f"case{n}/7_mask.tif", n) for n in (1, 2)],
        [({}, [1, 2])],
    ),
    "classes that are called like maps": (
        ["with_mask/0.png", "without_mask/0.png"],
        [({}, ["with_mask", "without_mask"])],
    ),
    "a class called train": (
        ["bus/0.jpg", "car/0.jpg", "train/0.jpg"],
        [({}, ["bus", "car", "train"])],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout(tmp_path, layout):
    files, readings = LAYOUTS[layout]
    write(tmp_path, *files)
    for options, labels in readings:
        source = ingest.open(
            tmp_path / options.get("at", ""),
            **{name: value for name, value in options.items() if name != "at"},
        )
        assert labels_of(source) == labels
        assert source.format and source.reason


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["CXR_png/a.png", "masks/a_mask.png"], "two ways.*label_maps=.*class_folders"),
        (["Input/a.jpg", "Task1_GroundTruth/a_segmentation.png"], "two ways.*label_maps="),
        ([f"{c}/{kind}/0.png" for c in "xy" for kind in ("images", "masks")], "two ways.*mix"),
        (["a/airfield/0.jpg", "a/alley/0.jpg", "b/bar/0.jpg"], "two ways.*'a/airfield'"),
        (["set/cat/0.jpg", "set/dog/0.jpg"], "two ways.*open .*set"),
        (["cars_train/0.jpg", "cars_test/0.jpg"], "splits 'cars_test', 'cars_train'"),
        (["train/0.jpg", "eval/0.jpg"], "splits 'eval', 'train'"),
        (["train/cat.0.jpg", "test1/1.jpg"], "two ways.*splits such as 'test1'"),
        ([f"{s}{side}/0.jpg" for s in ("train", "test") for side in "AB"], "two ways.*'testA'"),
        (["data_256/a/alley/0.jpg", "val_256/0.jpg"], "two ways.*'val_256'"),
        (["images_001/images/0.png", "images_002/images/1.png"], "two ways.*parts of one set"),
        (["HAM_images_part_1/0.jpg", "HAM_images_part_2/1.jpg"], "two ways.*parts of one set"),
        (["00000/00000.png", "01000/01000.png"], "two ways.*parts of one set"),
        (["images_png/0.png", "masks_png/0.png"], "two ways.*label_maps="),
        ([f"{c}/{kind}_png/0.png" for c in "xy" for kind in ("images", "masks")], "two ways.*mix"),
        ([f"{n}/0.png" for n in ("image_2", "depth", "flow", "semantic", "x")], "label_maps="),
        (["images/a.jpg", "v2.0/labels/a.png"], "two ways.*label_maps="),
        (["photos/0.jpg", {"annotations/0.mat": ""}], "seem to be no classes"),
        (["images/a/1.jpg", {"meta/train.txt": "a/1"}], "splits 'train'"),
        (["images/0.jpg", "masks/0_a.png", "masks/0_b.png"], "'_a', '_b'; choose one with label="),
        (
            [{f"{c}/train-0.parquet": parquet({"image": [png()]})} for c in ("en", "de")],
            "'de', 'en'; open one",
        ),
        (
            ["a/0.png", "a/1.png", "b/2.png", {"labels.csv": "path,label\na/0.png,x\na/1.png,y"}],
            "two ways.*format='manifest'.*format='class_folders'",
        ),
    ],
)
def test_folders_that_may_be_no_classes_are_refused(tmp_path, files, message):
    with pytest.raises(ingest.SourceError, match=message):
        ingest.open(write(tmp_path, *files))


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["jpg/0.jpg"], {}, "'jpg' is the only class"),
        ([f"{n}/0.jpg" for n in range(11)], {}, "'10' has the id 2"),
        (["train/a/0.jpg", "val/b/0.jpg"], {"split": "train"}, "training lacks.*'b'"),
    ],
)
def test_doubts_are_reported(tmp_path, caplog, files, options, message):
    ingest.open(write(tmp_path, *files), **options)
    assert any(r.levelname == "WARNING" and re.search(message, r.message) for r in caplog.records)


def test_plain_class_folders_raise_no_doubt(tmp_path, caplog):
    write(
        tmp_path, *(f"{s}/{c}/0.jpg" for s in ("train", "val") for c in "ab"), {"val/a/x.txt": ""}
    )
    assert labels_of(ingest.open(tmp_path, split="val")) == ["a", "b"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    "names",
    [
        ["class_1", "class_2"],
        ["cat_images", "dog_images"],
        ["test1", "test2"],
        ["1000", "2000"],
        ["TRAINS", "VALE"],
        [*"0123456789"],
    ],
)
def test_classes_that_only_look_like_parts_or_splits(tmp_path, caplog, names):
    assert ingest.open(write(tmp_path, *(f"{name}/0.png" for name in names))).classes == names
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def as_folders(split, names):
    return {f"{split}/{name}/0.png": png() for name in names}


def as_manifest(split, names):
    return {"0.png": png(), f"{split}.csv": "path,label" + "".join(f"\n0.png,{n}" for n in names)}


def as_flat_folder(split, names):
    rows = "".join(f"\n{split}/{name}.png,{name}" for name in names)
    return {f"{split}/{name}.png": png() for name in names} | {f"{split}.csv": "path,label" + rows}


def as_tar(split, names):
    members = {f"{n}.{e}": d for n in names for e, d in (("png", png()), ("cls", n.encode()))}
    return {f"{split}-00.tar": tar(members)}


def as_parquet(split, names):
    return {f"data/{split}-00.parquet": parquet({"image": [png()] * len(names), "label": names})}


@pytest.mark.parametrize("names", [["ant", "bee", "cat"], ["10", "2", "other"]])
@pytest.mark.parametrize(
    ("train", "val"),
    [(kind, kind) for kind in (as_folders, as_manifest, as_tar, as_parquet)]
    + [(as_folders, as_flat_folder)],
)
def test_a_split_that_lacks_a_class_has_the_same_ids(tmp_path, names, train, val):
    write(tmp_path, train("train", names), val("val", names[1:2]))
    sources = [
        ingest.open(tmp_path, split=split, **{"format": "manifest"} if train is as_manifest else {})
        for split in ("train", "val")
    ]
    assert [source.classes for source in sources] == [names, names]
    assert [stored(source)["label"] for source in sources] == [[0, 1, 2], [1]]


def test_dots_in_a_tars_keys_and_fields(tmp_path):
    keys = ["plain", "shot 10.15.32", "v2.0", "v2.1", "a.b/c"]
    members = {}
    for number, key in enumerate(keys):
        members |= {
            f"{key}.jpg": png(),
            f"{key}.cls": b"%d" % number,
            f"{key}.seg.png": png(number),
        }
    write(tmp_path, {"a.tar": tar(members)})
    for label in None, "seg.png":
        source = ingest.open(tmp_path, label=label)
        assert names_of(source, tmp_path) == [f"a.tar#{key}" for key in keys]
        assert labels_of(source) == [0, 1, 2, 3, 4]


def test_tags_and_splits_in_the_rows_of_a_table(tmp_path):
    import datasets

    table = hugging_face(
        [(png(), [0, 2]), (png(), []), (png(), [1])], split=["val", "val", "train"]
    )
    table.cast_column("label", datasets.List(datasets.ClassLabel(names=[*"xyz"]))).to_parquet(
        tmp_path / "a.parquet"
    )
    source = ingest.open(tmp_path, split="validation")
    assert (source.classes, labels_of(source)) == ([*"xyz"], [[1, 0, 1], [0, 0, 0]])


def test_shards_with_ever_new_fields(tmp_path):
    shards = {f"{n}.tar": tar({f"0.{n}x{m}": b"" for m in range(60)}) for n in range(6)}
    with pytest.raises(ingest.SourceError, match="limit of 256 kinds"):
        ingest.open(write(tmp_path, shards))


@pytest.mark.parametrize("kind", [as_tar, as_parquet])
def test_other_splits_move_no_id_of_training_shards(tmp_path, kind):
    write(tmp_path, kind("train", ["b", "c"]), kind("val", ["a", "c"]), kind("test", ["?"]))
    train, val = (ingest.open(tmp_path, split=split) for split in ("train", "val"))
    assert train.classes == val.classes == ["b", "c", "a"]
    assert (stored(train)["label"], stored(val)["label"]) == ([0, 1], [2, 1])


PHOTOS = "a/0.jpg", "a/1.jpg", "b/2.jpg"


@pytest.mark.parametrize(
    ("files", "options", "fingerprint"),
    [
        (
            [*PHOTOS, {"l.csv": "path,label\nb/2.jpg,y\na/0.jpg,x\n"}],
            {},
            "96e7c52e34363bff4523726c17b3878e",
        ),
        (
            [*PHOTOS, {"l.csv": "path,label,split\nb/2.jpg,y,val\na/0.jpg,x,train\na/1.jpg,z,val"}],
            {"split": "val"},
            "0d137ba9afcb05fbcff36e913992403c",
        ),
        (
            [*PHOTOS, {"l.csv": "path,p,q\nb/2.jpg,0,1\na/0.jpg,1,1"}],
            {"label": ["p", "q"]},
            "fe7589ea17bb3d343966727488accdae",
        ),
        (
            [
                "train/10/a.jpg",
                "train/2/a.jpg",
                "val/2/a.jpg",
                {"val.csv": "path,label\nval/2/a.jpg,2"},
            ],
            {"split": "val"},
            "a537ee084dabf9792364079e8578f3e4",
        ),
        (
            ["train/images/a.jpg", "train/labels/a.png", "val/images/b.jpg", "val/labels/b.png"],
            {"split": "val"},
            "4f818b97e234480a5165c1a27409a8da",
        ),
    ],
)
def test_states_of_the_first_release_still_fit(tmp_path, files, options, fingerprint):
    assert ingest.open(write(tmp_path, *files), **options).catalog.fingerprint == fingerprint


def test_a_splits_list_may_start_with_blank_lines(tmp_path):
    lists = {"meta/train.txt": "\r\n\r\npie/1\r\n", "meta/test.txt": "\n \nsoup/2"}
    write(tmp_path, "images/pie/1.jpg", "images/soup/2.jpg", lists)
    assert labels_of(ingest.open(tmp_path, split="test")) == ["soup"]
