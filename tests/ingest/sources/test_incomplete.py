"""What would lose a sample or misread a label is refused, with the argument that settles it."""

import json

import numpy as np
import pytest
from PIL import Image

import ingest
import ingest.tools
from tests.support.layouts import labels_of, parquet, png, tar, write

TAR = tar({"0.png": png()})
ALLOW = {"allow_incomplete": True}
VOC = "<annotation><object><name>a</name><bndbox>{}</bndbox></object></annotation>".format(
    "<xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax>"
)
YOLO = "0 0.5 0.5 0.5 0.5\n"


def coco(*boxes):
    objects = [{"image_id": 1, "category_id": 1, **box} for box in boxes]
    images = [{"id": 1, "file_name": "0.png", "width": 4, "height": 4}]
    document = {"images": images, "categories": [{"id": 1, "name": "a"}], "annotations": objects}
    return ["0.png", {"coco.json": json.dumps(document)}]


def labelled(*labels):
    return ["0.png", {"a.csv": "path,label" + "".join(f"\n0.png,{label}" for label in labels)}]


BOX = {"bbox": [0, 0, 2, 2]}
# For each: its files, the arguments, the message, the arguments that settle it, and the length.
CASES = {
    "unlisted images": (
        ["0.png", "1.png", {"metadata.csv": "file_name,label\n0.png,a"}],
        *({}, r"does not list: .*1\.png", {"exclude": ["1.png"]}, 1),
    ),
    "DICOM": (["a/0.jpg", "b/0.jpg", "b/1.DCM"], {}, "1 DCM images", ALLOW, 2),
    "no ending": (["a/0.jpg", "b/0.jpg", "b/c/1"], {}, "wrong ending, .*/b/c/1,", ALLOW, 2),
    "a URL's query": (["0.jpg", "1.jpg?w=200"], {}, r"wrong ending, .*1\.jpg\?w", ALLOW, 1),
    "DICOM in a tar": ([{"a.tar": tar({"0.png": png(), "1.dcm": b"."})}], {}, "DCM", ALLOW, 1),
    "DICOM beside YOLO's images": (["0.png", "1.dcm", {"0.txt": YOLO}], {}, "DCM", ALLOW, 1),
    "a table with an unusual label": (
        ["train/a.jpg", "test/b.jpg", {"labels.csv": "id,breed\na,pug"}],
        *({"split": "train"}, "labels.csv lists .*'breed'", {"label": "breed"}, 1),
    ),
    "captions of an unusual name": (
        ["0.png", {"metadata.csv": "file_name,prompt\n0.png,a cat"}],
        *({}, "'prompt'.*caption=", {"caption": "prompt"}, 1),
    ),
    "YOLO in class folders": (
        ["a/0.png", "b/1.png", {"b/1.txt": YOLO}],
        *({}, r"1\.txt, pass format='yolo'.*'class_folders'", {"format": "yolo"}, 2),
    ),
    "XML in class folders": (
        ["a/0.png", "b/1.png", {"b/1.xml": VOC}],
        *({}, "two ways", {"format": "class_folders"}, 2),
    ),
    "a confidence": (["0.png", {"0.txt": "0 .5 .5 .5 .5 .9"}], {}, "a confidence", ALLOW, 1),
    "a line among labelme's shapes": (
        ["0.png", {"0.json": '{"shapes": [{"label": "a", "points": [], "shape_type": "line"}]}'}],
        *({}, r"a line in 0\.png", ALLOW, 1),
    ),
    "a class among boxes": (coco(BOX, {}), {}, "classes without a box", ALLOW, 1),
    "a row for each polygon": (
        ["0.png", {"a.csv": "filename,class,polygon\n0.png,a,0 0 2 2 0 2\n0.png,b,1 1 2 2 0 2"}],
        *({}, "a row for each shape", {"label": "class"}, 2),
    ),
    "a table opened without its label": (
        ["0.png", {"a.csv": "filename,breed\n0.png,pug"}],
        *({}, "'breed'.*label=", {"label": "breed"}, 1),
    ),
    "a box table's lost image": (
        ["0.png", {"a.csv": "filename,xmin,ymin,xmax,ymax\n0.png,0,0,2,2\n1.png,0,0,2,2"}],
        *({}, r"is missing: .*1\.png", {"exclude": ["1.png"]}, 1),
    ),
    "a YOLO label in a folder without images": (
        ["images/0.png", {"labels/0.txt": YOLO, "labels/day/1.txt": YOLO}],
        *({}, r"without an image: .*day/1\.txt", ALLOW, 1),
    ),
    "a data.yaml without names": (
        ["images/0.png", {"labels/0.txt": YOLO, "data.yaml": "dataset: {kinds: [a]}"}],
        *({}, r"data\.yaml cannot be read", {"classes": ["a"]}, 1),
    ),
    "maps of any name": (
        ["rgb/0.jpg", "depth/0.png"],
        *({}, "'depth' as label maps", {"format": "class_folders"}, 2),
    ),
    "domains": (
        [f"{domain}/{name}/0.jpg" for domain in ("art", "photo") for name in "xy"],
        *({}, "'x', 'y' as the classes", {"format": "class_folders"}, 4),
    ),
    "splits within classes": (
        [f"{name}/{split}/0.jpg" for name in "xy" for split in ("train", "test")],
        *({}, "as splits", {"format": "class_folders"}, 4),
    ),
    "flat validation": (
        ["train/a/0.jpg", "train/b/0.jpg", "val/0.jpg"],
        *({"split": "val"}, "no class folders", {"label": False}, 1),
    ),
    "a class spelt otherwise in validation": (
        ["train/cat/0.jpg", "train/dog/0.jpg", "val/Cat/0.jpg"],
        *({"split": "val"}, "'Cat' and 'cat' differ", {"classes": ["Cat", "cat", "dog"]}, 1),
    ),
    "classes in a tar": (
        [{"a.tar": tar({"cat/0.png": png(), "dog/0.png": png()})}],
        *({}, "are no classes", {"label": False}, 2),
    ),
    "second pictures": (
        [{"a.tar": tar({"0.jpg": png(), "0.png": png()})}],
        *({}, "several pictures", {"label": "png"}, 1),
    ),
    "tags": (labelled("a", "b", "a b"), {}, "pass tags=' '", {"tags": " "}, 3),
    "spellings": (labelled("cat", "Cat"), {}, "differ only in", {"classes": ["cat", "Cat"]}, 2),
    "a word among ids": (
        labelled(1, 2, 3, "O"),
        *({}, "line 5: 'label' is 'O'", {"classes": [*"123O"]}, 4),
    ),
    "training that cannot be opened": (
        [
            {
                "train-0.parquet": b"PAR1",
                "val-0.parquet": parquet({"image": [png()], "label": ["b"]}),
            }
        ],
        *({"split": "val"}, "must be those of 'train'", {"classes": ["a", "b"]}, 1),
    ),
    "a YOLO label without an image": (
        ["images/0.png", {"labels/0.txt": YOLO, "labels/1.txt": YOLO}],
        *({}, r"without an image: .*1\.txt", {"exclude": ["1.txt"]}, 1),
    ),
    "XML without an image": (["0.png", {"0.xml": VOC, "1.xml": VOC}], {}, r"1\.xml", ALLOW, 1),
    "images in a subfolder without XML": (
        ["0.png", "day/1.png", {"0.xml": VOC}],
        *({}, r"folders without XML files: .*1\.png", ALLOW, 1),
    ),
    "boxes beside the image": (coco(BOX, {"bbox": [9, 9, 2, 2]}), {}, "50% of all", ALLOW, 1),
    "an object without a mask": (
        coco(BOX, BOX | {"segmentation": [[0, 0, 2, 0, 2, 2]]}),
        *({"masks": True}, "1 objects have no mask", ALLOW, 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_and_its_way_out(tmp_path, case):
    files, options, message, settling, length = CASES[case]
    write(tmp_path, *files)
    location = tmp_path / "a.csv" if files[0] == "0.png" and "a.csv" in files[1] else tmp_path
    with pytest.raises(ingest.SourceError, match=message):
        ingest.open(location, **options)
    assert len(ingest.open(location, **options, **settling)) == length


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train/photo.txt", "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67"),  # KITTI
        ("train/photo.txt", "3"),
        ("train/gt_photo.txt", "377,117,463,117,465,130,378,130,Theatre"),  # ICDAR
        ("train/export.json", ""),
        ("train.json", '{"photo": "cat"}'),
        ("labels.xlsx", "PK"),
        ("train/photo.mat", "MATLAB"),
        ("train/ann/photo.png.json", '{"objects": [{"classTitle": "a"}]}'),  # Supervisely
        ("train/_annotations.txt", "photo.png 1,1,3,3,0"),  # Keras' YOLO
        ("train/_annotations.csv", "photo.png,1,1,3,3,a"),  # RetinaNet
        ("train/via.json", '{"photo.png71": {"filename": "photo.png", "regions": []}}'),
        ("train/_createml.json", '[{"image": "photo.png", "annotations": []}]'),
        ("tasks.json", '[{"data": {"image": "/data/upload/1/photo.png"}}]'),  # Label Studio
        ("train_labels/photo.txt", "0 0.5 0.5 0.5 0.5"),
        ("annotations/train.txt", "photo.png\n1\n1 1 2 2 0 0"),  # WIDER
    ],
)
def test_annotations_that_are_not_read_are_named(tmp_path, name, text):
    write(tmp_path, "train/photo.png", "test/photo.png", {name: text})
    with pytest.raises(ingest.SourceError, match=f"{name.rpartition('/')[2]}.*label=False"):
        ingest.open(tmp_path, split="train")
    assert len(ingest.open(tmp_path, split="train", label=False)) == 1
    assert len(ingest.open(tmp_path, split="test")) == 1


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["s-00.tar", "s-02.tar"], "s-01.tar"),
        (["s-000003.tar", "s-000005.tar"], "s-000004.tar"),
        ([f"part{n}.tar" for n in range(12) if n != 9], "part9.tar"),
        (["0.parquet", "2.parquet"], "1.parquet"),
        (["s-0-of-3.tar", "s-1-of-3.tar"], "s-2-of-3.tar"),
        ([f"s-0000{n}-of-00003-{str(n) * 16}.parquet" for n in (0, 2)], "s-00001-of-00003.parquet"),
    ],
)
def test_a_missing_shard(tmp_path, names, missing):
    ending = missing.rpartition(".")[2]
    write(tmp_path, dict.fromkeys(names, TAR if ending == "tar" else parquet({"image": [png()]})))
    for location in tmp_path, tmp_path / f"*.{ending}":
        with pytest.raises(ingest.SourceError, match=f"/{missing} is missing.*allow_incomplete"):
            ingest.open(location)
        assert len(ingest.open(location, **ALLOW)) == len(names)
    assert len(ingest.open([tmp_path / name for name in names])) == len(names)


@pytest.mark.parametrize(
    "stems", [["s-2019", "s-2023"], ["s-0000", "s-1000"], ["s-07", "s-08"], ["a-01", "b-03"]]
)
def test_numbers_that_leave_no_gap(tmp_path, stems):
    assert len(ingest.open(write(tmp_path, {f"{stem}.tar": TAR for stem in stems}))) == 2


@pytest.mark.parametrize(
    "files",
    [
        ["a/0.jpg", "b/0.jpg", {"a/0.CR2": "", "a/Thumbs.db": "", "logo.svg": "", "b/.0.heic": ""}],
        ["0.png", "1.png", {"0.txt": "2 cats", "1.txt": "a dog", "0.json": "{}"}],
        ["0.png", "1.png", {"0.json": "{}", "log.csv": "epoch,loss\n1,0.5"}],
        [
            "0.png",
            "1.png",
            "0.png~",
            "1.png_original",
            {"LICENSE": "", "1.png:Zone.Identifier": "."},
        ],
        ["0", "1", {"metadata.csv": "file_name,label\n0,a\n1,b"}],
        ["0.png", "1.png", {"all.txt": "0.png\n1.png", "md5.txt": "9f 0.png", "0.json": "[1]"}],
        ["0.png", "1.png", {"list.csv": "path\n0.png\n1.png"}],
        ["docs/a.png", "x/0.png", "x/1.png", {"metadata.csv": "path,label\nx/0.png,a\nx/1.png,b"}],
        ["images/0.png", "images/1.png", {"labels/0.txt": YOLO, "labels/README.txt": "Hello"}],
    ],
)
def test_untidy_folders_open(tmp_path, files):
    assert len(ingest.open(write(tmp_path, *files))) == 2


def test_classes_of_several_words_are_no_tags(tmp_path):
    names = [f"{colour} {thing}" for colour in ("red", "blue", "grey") for thing in ("car", "bus")]
    assert labels_of(ingest.open(write(tmp_path, *labelled(*names)))) == names


def test_balance_leaves_no_sample_out():
    source = ingest.open(["/0.png", "/1.png", "/2.png"], labels=[0, -1, 1])
    with pytest.raises(ingest.ConfigError, match=r"never draw 1 samples.*/1\.png"):
        ingest.balance(source)
    assert len(ingest.balance(source.select(np.flatnonzero(source.labels >= 0)))) == 2


@pytest.mark.parametrize("item", ["/0.png", {"image": np.zeros((512, 512, 3), np.uint8)}])
def test_an_endless_generator(monkeypatch, item):
    monkeypatch.setattr("ingest.sources.given.MOST_ITEMS", 10_000)
    with pytest.raises(ingest.ConfigError, match="limit of 10,000 items or 1 GiB"):
        ingest.open(item for _ in iter(int, 1))
    assert len(ingest.open(item for _ in range(3))) == 3


def test_numbered_shards_beside_many_images_are_not_left_out(tmp_path):
    for number in range(9):
        Image.new("RGB", (4, 4)).save(tmp_path / f"photo{number}.png")
    picture = (tmp_path / "photo0.png").read_bytes()
    for number in range(2):
        (tmp_path / f"part-{number:05}.tar").write_bytes(tar({f"{number}.png": picture}))
    with pytest.raises(ingest.SourceError, match=r"two ways.*'images'.*'webdataset'"):
        ingest.open(tmp_path)
    assert len(ingest.open(tmp_path, format="webdataset")) == 2
    assert len(ingest.tools.open_every_image(str(tmp_path))) == 11
