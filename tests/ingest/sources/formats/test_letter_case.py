"""Tables, lists and annotations are found whatever the letter case of their names."""

import json
import posixpath

import pytest

import ingest
from tests.support import exports
from tests.support.layouts import labels_of, names_of, parquet, png, write

SPELLINGS = [
    pytest.param(str.upper, id="upper"),
    pytest.param(str.lower, id="lower"),
    pytest.param(str.title, id="title"),
    pytest.param(
        lambda name: "{}.{}".format(name.partition(".")[0], name.partition(".")[2].upper()),
        id="ending",
    ),
]
BOXES = exports.VOC.format("ant", exports.BOX)

# For each: the files that keep their names, those that change, the split and the labels.
LAYOUTS = {
    "metadata in Parquet": (
        ["a.png"],
        {"metadata.parquet": parquet({"file_name": ["a.png"], "label": [3]})},
        None,
        [3],
    ),
    "metadata before the folders": (
        ["x/a.png", "x/b.png", "y/c.png"],
        {"metadata.csv": "file_name,label\nx/a.png,ant\nx/b.png,bee\ny/c.png,ant"},
        None,
        ["ant", "bee", "ant"],
    ),
    "Roboflow's classes": (
        ["a.png"],
        {"_classes.csv": "filename,width,label\na.png,0,1"},
        None,
        [[0, 1]],
    ),
    "a list for each split": (
        ["a.png", "b.png"],
        {"train.txt": "a.png 4", "val.txt": "b.png 7"},
        "val",
        [7],
    ),
    "VOC's label maps": (
        [
            *(f"JPEGImages/{n}.jpg" for n in (1, 2)),
            {f"SegmentationClass/{n}.png": png(n) for n in (1, 2)},
        ],
        {"ImageSets/Segmentation/val.txt": "2"},
        "val",
        [2],
    ),
    "Tiny ImageNet": (
        ["train/n1/a.JPEG", "train/n2/b.JPEG", "val/images/v.JPEG"],
        {"val/val_annotations.txt": "v.JPEG\tn2"},
        "val",
        ["n2"],
    ),
    "CUB": (
        ["images/ant/a.png", "images/bee/b.png"],
        {"images.txt": "1 ant/a.png\n2 bee/b.png", "train_test_split.txt": "1 1\n2 0"},
        "test",
        ["bee"],
    ),
}


def respelt(files, spell):
    """Changes the names of the files, but not those of their folders."""
    parts = ((posixpath.split(path), content) for path, content in files.items())
    return {posixpath.join(folder, spell(name)): content for (folder, name), content in parts}


@pytest.mark.parametrize("spell", SPELLINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_are_found(tmp_path, layout, spell):
    kept, changed, split, labels = LAYOUTS[layout]
    write(tmp_path, *kept, respelt(changed, spell))
    assert labels_of(ingest.open(tmp_path, split=split)) == labels


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_split_of_vocs_boxes_holds_only_its_own_images(tmp_path, spell):
    lists = {"ImageSets/Main/train.txt": "1", "ImageSets/Main/val.txt": "2"}
    boxes = {f"Annotations/{n}.xml": BOXES for n in (1, 2)}
    write(tmp_path, "JPEGImages/1.jpg", "JPEGImages/2.jpg", boxes, respelt(lists, spell))
    assert names_of(ingest.open(tmp_path, split="train"), tmp_path) == ["JPEGImages/1.jpg"]
    with pytest.raises(ingest.SourceError, match="choose one with split="):
        ingest.open(tmp_path)


@pytest.mark.parametrize("spell", SPELLINGS)
def test_ade20k_keeps_its_class_names(tmp_path, spell):
    names = respelt({"objectInfo150.txt": "1 0.1 2 3 wall\n2 0.1 2 3 sky, heaven"}, spell)
    write(tmp_path, "images/training/a.jpg", {"annotations/training/a.png": png(1)}, names)
    assert ingest.open(tmp_path, split="train").classes == ["background", "wall", "sky"]


def test_vocs_year_folder_gives_its_class_names(tmp_path):
    files = {"SegmentationClass/1.png": png(1), "ImageSets/Segmentation/val.txt": "1"}
    write(tmp_path / "voc2012", "JPEGImages/1.jpg", files)
    assert ingest.open(tmp_path, split="val").classes[:2] == ["background", "aeroplane"]


@pytest.mark.parametrize(
    "kind", [exports.as_coco, exports.as_roboflow, exports.as_cvat, exports.as_labelimg]
)
def test_splits_share_their_classes_though_their_files_are_spelt_differently(tmp_path, kind):
    train, val = kind("train", ["ant", "bee"]), kind("val", ["cow", "bee"])
    (path, content), *_ = val.items()
    del val[path]
    files = train | val | respelt({path: content}, str.upper)
    write(tmp_path, *(name if text is None else {name: text} for name, text in files.items()))
    for split in ("train", "val"):
        assert ingest.open(tmp_path, split=split).classes == ["ant", "bee", "cow"]


@pytest.mark.parametrize(
    "files",
    [
        {"img.txt": exports.LINE, "classes.txt": "ant\nbee"},
        {"img.xml": BOXES},
        {"img.json": json.dumps({"shapes": [{"label": "ant", "points": [[1, 1], [3, 3]]}]})},
        {"img.json": json.dumps({"label": "ant"})},
    ],
)
def test_annotations_that_miss_their_image_by_letter_case_are_named(tmp_path, files):
    with pytest.raises(ingest.SourceError, match=next(iter(files))):
        ingest.open(write(tmp_path, "IMG.png", files))


def test_a_caption_fits_its_image_in_any_letter_case(tmp_path):
    write(tmp_path, "IMG_1.png", "img_2.png", {"img_1.txt": "an ant", "IMG_2.PNG.txt": "a bee"})
    assert [sample["caption"] for sample in ingest.open(tmp_path)] == ["an ant", "a bee"]


def test_an_image_does_not_borrow_the_caption_of_its_namesake(tmp_path):
    write(tmp_path, "A.png", "a.png", "b.png", {"a.txt": "an ant", "b.txt": "a bee"})
    source = ingest.open(tmp_path, caption=True, allow_incomplete=True)
    assert names_of(source, tmp_path) == ["a.png", "b.png"]
