"""COCO, YOLO, Pascal VOC and Hugging Face's objects, as they are published and as they go wrong."""

import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO

import ingest
from ingest import transforms as T
from tests.support.scenes import (
    NAMES,
    assert_is_the_scenes,
    outline,
    points,
    scenes,
    write_coco,
    write_voc,
    write_yolo,
)

FLIP = ingest.Recipe([T.RandomHorizontalFlip(1)])


@pytest.mark.parametrize("split, keypoints", [("train", False), ("val", False), ("val", True)])
def test_coco_is_read_as_by_pycocotools(data, split, keypoints):
    source = ingest.open(data / "coco", split=split, masks=True, keypoints=keypoints)
    name = "person_keypoints" if keypoints else "instances"
    truth = COCO(data / f"coco/annotations/{name}_{split}2017.json")
    assert source.classes == [category["name"] for category in truth.dataset["categories"]]
    samples = [source[i] for i in range(len(source))]
    assert [sample["image_id"] for sample in samples] == sorted(truth.imgs)
    for sample in samples:
        objects = truth.imgToAnns[sample["image_id"]]
        assert len(sample["boxes"]) == len(objects)
        for at, one in enumerate(objects):
            x, y, width, height = one["bbox"]
            assert np.allclose(sample["boxes"][at], [x, y, x + width, y + height], atol=0.011)
            assert source.category_ids[sample["box_labels"][at]] == one["category_id"]
            assert sample["crowd"][at] == one["iscrowd"]
            assert np.array_equal(sample["masks"][at], truth.annToMask(one))
            assert not keypoints or sample["keypoints"][at].ravel().tolist() == one["keypoints"]


def test_any_run_lengths_are_decoded(tmp_path):
    rng, expected = np.random.default_rng(0), {}

    def as_runs(index):
        sides = {image["id"]: (image["height"], image["width"]) for image in index["images"]}
        for at, one in enumerate(index["annotations"]):
            mask = rng.random(sides[one["image_id"]]) < [0, 1, 0.001, 0.5, 0.999][at % 5]
            runs = run_lengths.encode(np.asfortranarray(mask, np.uint8))
            edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
            counts = np.diff([0, *edges, mask.size]).tolist()
            one["segmentation"] = runs | {"counts": counts if at % 2 else runs["counts"].decode()}
            expected.setdefault(one["image_id"] - 100, []).append(mask)

    source = ingest.open(write_coco(tmp_path, as_runs), masks=True)
    assert all(np.array_equal(source[i]["masks"], masks) for i, masks in expected.items())


@pytest.mark.parametrize(
    "images, path, opened, split",
    [
        ("train2017", "annotations/instances_train2017.json", "", "train"),
        ("train2017", "annotations/instances_train2017.json", "train2017", None),
        ("images/val", "annotations/val.json", "annotations/val.json", None),
        ("valid", "valid/_annotations.coco.json", "", "val"),
        ("images", "annotations/instances_default.json", "", None),
        ("data", "labels.json", "", None),
        ("train", "train.json", "", "training"),
    ],
)
def test_coco_layouts(tmp_path, images, path, opened, split):
    write_coco(tmp_path, images=images, path=path)
    source = ingest.open(tmp_path / opened, split=split, masks=True, keypoints=True)
    assert_is_the_scenes(pickle.loads(pickle.dumps(source)))
    assert (source.format, source.category_ids) == ("coco", [1, 3, 90])


def test_classes_are_matched_by_name(tmp_path):
    backwards = ingest.open(write_coco(tmp_path / "coco"), classes=["cat", *NAMES[::-1]])
    assert_is_the_scenes(backwards)
    assert backwards.category_ids == [-1, 90, 3, 1]
    both = ingest.mix([backwards, ingest.open(write_yolo(tmp_path / "yolo"))], weights=[1, 1])
    assert_is_the_scenes(both.select(range(6, 18)), [*range(6, 12), *range(6)])


def changed(part, **values):
    return lambda index: index[part][-1].update(values)


@pytest.mark.parametrize(
    "change, message",
    [
        (changed("annotations", image_id=7), "image_id 7"),
        (changed("annotations", category_id=2), "category_id 2"),
        (changed("annotations", bbox=[1, 2, 3]), r"annotations\[17\].*bbox"),
        (changed("images", id=101), "image id 101 occurs twice"),
        (lambda index: index.pop("categories"), "categories"),
    ],
)
def test_coco_files_that_contradict_themselves(tmp_path, change, message):
    with pytest.raises(ingest.SourceError, match=f"instances_train.json.*{message}"):
        ingest.open(write_coco(tmp_path, change))


@pytest.mark.parametrize(
    "segmentation",
    [
        [[1, 2, 3, 4, 5, 6, 7]],
        [[0, 0, 1e9, 0, 5, 5]],
        {"size": [5, 5], "counts": [25]},
        {"counts": "abc"},
        [[1, 2, 3, 4, 5, 6], 7],
        "polygon",
    ],
)
def test_a_bad_mask_is_a_bad_sample(tmp_path, segmentation):
    write_coco(tmp_path, changed("annotations", segmentation=segmentation))
    with pytest.raises(ingest.SampleError, match=r"111.png.*(mask|polygon)"):
        ingest.open(tmp_path, masks=True)[11]
    assert_is_the_scenes(ingest.open(tmp_path))


def flawed(index):
    boxes = [-5, 2, 20, 1000], [4, 4, 0, 9], [500, 4, 9, 9]
    for one, box in zip(index["annotations"][-3:], boxes, strict=True):
        one["bbox"] = box
    index["images"][-1]["width"] += 1


def test_flawed_boxes_follow_the_stated_rules(tmp_path, caplog):
    source = ingest.open(write_coco(tmp_path, flawed), masks=True)
    sample = source[11]
    assert sample["boxes"].tolist() == [[0, 2, 15, len(sample["image"])]]
    assert len(sample["masks"]) == len(sample["box_labels"]) == 1
    assert caplog.text.count("1 boxes") == caplog.text.count("111.png") == 3
    with pytest.raises(ingest.SampleError, match=r"100.png.*annotations are for"):
        source[0]


def turn_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).save(path, exif=exif)


def test_annotations_that_ignore_the_exif_rotation(tmp_path):
    expected = ingest.open(write_coco(tmp_path))[3]["boxes"]
    turn_by_exif(tmp_path / "train/103.png")
    source = ingest.open(tmp_path).select([3])
    with pytest.raises(ingest.SampleError, match=r"103.png.*exif=False"):
        source[0]
    (batch,) = ingest.Loader(source, ingest.Recipe([], exif=False), batch_size=1)
    assert np.array_equal(batch["boxes"][0], expected)


def test_images_that_are_missing_or_unlisted_are_named(tmp_path):
    (write_coco(tmp_path) / "train/104.png").rename(tmp_path / "train/extra.png")
    with pytest.raises(ingest.SourceError, match=r"is missing: .*104\.png.*allow_incomplete"):
        ingest.open(tmp_path)
    with pytest.raises(ingest.SourceError, match=r"do not list: .*extra\.png.*allow_incomplete"):
        ingest.open(tmp_path, exclude=["104.png"])
    rest = [number for number in range(12) if number != 4]
    assert_is_the_scenes(ingest.open(tmp_path, exclude=["extra.png", "104.png"]), rest)
    assert_is_the_scenes(source := ingest.open(tmp_path, allow_incomplete=True), rest)
    assert [*source.ignored.values()] == [1, 1]


def test_the_yolo_sample(data):
    source = ingest.open(data / "yolo", split="train")
    assert (len(source), source.classes[:2]) == (8, ["person", "bicycle"])
    for i in range(len(source)):
        sample, path = source[i], source.name(i).replace("images", "labels")[:-3] + "txt"
        rows = np.loadtxt(path, ndmin=2) if (data / path).exists() else np.empty((0, 5))
        corners = sample["boxes"].reshape(-1, 2, 2) / sample["image"].shape[1::-1]
        found = np.c_[sample["box_labels"], corners.mean(1), corners[:, 1] - corners[:, 0]]
        assert np.allclose(found, rows, atol=1e-4)
    with pytest.raises(ingest.SourceError, match="split="):
        ingest.open(data / "yolo")


@pytest.mark.parametrize(
    "images, settings, opened",
    [
        ("images/train", "path: ../datasets/elsewhere\ntrain: images/train\nval:\n", "data.yaml"),
        ("train/images", "train: ../train/images\n", ""),
        ("train/images", "train: [train/images]\n", "train"),
        ("images/a", "train: list.txt\n", ""),
        ("images", "", ""),
    ],
)
def test_yolo_layouts(tmp_path, images, settings, opened):
    write_yolo(tmp_path, "polygons", images, settings)
    (tmp_path / "classes.txt").write_text("\r\n".join(NAMES))
    (tmp_path / "list.txt").write_text("".join(f"./images/a/{100 + n}.png\n" for n in range(12)))
    assert_is_the_scenes(ingest.open(tmp_path / opened, masks=True))


def test_yolo_poses_flip_by_flip_idx(tmp_path):
    settings = "train: images/train\nkpt_shape: [3, 3]\n"
    unpaired = ingest.open(write_yolo(tmp_path / "a", "poses", settings=settings), keypoints=True)
    assert_is_the_scenes(unpaired)
    with pytest.raises(ingest.ConfigError, match="flip_idx"):
        FLIP(unpaired[1])
    paired = write_yolo(tmp_path / "b", "poses", settings=settings + "flip_idx: [0, 2, 1]\n")
    assert FLIP(ingest.open(paired, keypoints=True)[1])["keypoints"][0, :, 2].tolist() == [2, 1, 2]
    with pytest.raises(ingest.SourceError, match="no masks"):
        ingest.open(paired, masks=True)


@pytest.mark.parametrize(
    "line", ["3 .5 .5 .1 .1", "0 50 50 10 10", "0 .5 .5 .1", "red .5 .5 .1 .1", "0 nan .5 .1 .1"]
)
def test_a_bad_yolo_line_is_named(tmp_path, line):
    (write_yolo(tmp_path) / "labels/train/103.txt").write_text(f"0 .5 .5 .1 .1\n\n{line}\n")
    with pytest.raises(ingest.SourceError, match=r"103.txt, line 3"):
        ingest.open(tmp_path)


def test_pascal_voc(tmp_path):
    root = write_voc(tmp_path / "VOCdevkit/VOC2012")
    for task, stems in (("Main", "101\n103\n"), ("Segmentation", "107\n")):
        (root / "ImageSets" / task).mkdir(parents=True)
        (root / "ImageSets" / task / "train.txt").write_text(stems)
    assert_is_the_scenes(source := ingest.open(tmp_path, split="train"), [1, 3])
    assert source[1]["crowd"].tolist() == [
        source.classes[n] == "blue" for n in source[1]["box_labels"]
    ]
    _, pixels, objects = [*scenes()][7]
    numbers = sum((pixels[..., one[0]] > 0) * n for n, one in enumerate(objects, 1))
    for folder in ("SegmentationObject", "SegmentationClass"):
        (root / folder).mkdir()
        Image.fromarray(numbers.astype(np.uint8)).save(root / folder / "107.png")
    assert_is_the_scenes(ingest.open(root, split="train", masks=True), [7])
    with pytest.raises(ingest.SourceError, match=r"two ways.*voc-boxes"):
        ingest.open(root, split="train")
    assert_is_the_scenes(ingest.open(root, split="train", format="voc-boxes"), [1, 3])
    assert "label" in ingest.open(root, split="train", format="voc")[0]


@pytest.mark.parametrize(
    "images, notes, split", [("images", "annotations", None), ("train", "train", "train")]
)
def test_voc_as_labelling_tools_write_it(tmp_path, images, notes, split):
    assert_is_the_scenes(ingest.open(write_voc(tmp_path, images, notes), split=split))
    (tmp_path / notes / "105.xml").write_text("<annotation><object>")
    with pytest.raises(ingest.SourceError, match=r"105.xml"):
        ingest.open(tmp_path, split=split)


def hugging_face(form, with_sizes=True, as_structs=False):
    import datasets

    rows = []
    for _, pixels, objects in scenes():
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        corners = np.reshape(objects, (-1, 5))[:, 1:].astype(float)
        boxes = corners - (form == "xywh") * corners[:, [0, 1, 0, 1]] * [0, 0, 1, 1]
        found = {"bbox": boxes.tolist(), "category": [one[0] for one in objects]}
        found["segmentation"] = [[outline(*box)] for box in corners.tolist()]
        found["keypoints"] = [points(*box) for box in corners.tolist()]
        if as_structs:
            found = [
                dict(zip(found, one, strict=True)) for one in zip(*found.values(), strict=True)
            ]
        sizes = {"height": len(pixels), "width": pixels.shape[1]} if with_sizes else {}
        rows.append({"image": {"bytes": file.getvalue(), "path": None}, "objects": found, **sizes})
    dataset = datasets.Dataset.from_list(rows)
    features, names = dataset.features.copy(), datasets.ClassLabel(names=NAMES)
    if as_structs:
        features["objects"] = datasets.List(features["objects"].feature | {"category": names})
    else:
        features["objects"]["category"] = datasets.List(names)
    return dataset.cast(datasets.Features(features | {"image": datasets.Image()}))


@pytest.mark.parametrize("form, as_structs", [("xywh", False), ("xyxy", True)])
def test_the_objects_column(tmp_path, form, as_structs):
    dataset = hugging_face(form, as_structs=as_structs)
    dataset.to_parquet(tmp_path / "train.parquet", batch_size=4)
    for location in (tmp_path, dataset):
        assert_is_the_scenes(ingest.open(location, masks=True, keypoints=True))
    assert_is_the_scenes(ingest.open(dataset.select([7, 2, 3, 11])), [7, 2, 3, 11])
    source, recipe = ingest.open(tmp_path), ingest.recipes.detection(style="yolo", size=32)
    for batch in ingest.Loader(source, recipe, batch_size=3):
        assert np.array_equal(batch["boxes"][0], recipe(source[batch["index"][0]])["boxes"])
    assert "boxes" not in ingest.open(tmp_path, label=False)[0]


def test_boxes_that_fit_two_forms_are_not_guessed():
    dataset = hugging_face("xyxy", with_sizes=False)
    with pytest.raises(ingest.SourceError, match=r"'xywh' or 'xyxy'.*box_format="):
        ingest.open(dataset)
    assert_is_the_scenes(ingest.open(dataset, box_format="xyxy"))


def test_masks_need_a_source_with_objects(photos):
    with pytest.raises(ingest.ConfigError, match="masks"):
        ingest.open(photos, masks=True)


def test_a_changed_file_is_read_again(tmp_path):
    assert len(ingest.open(write_coco(tmp_path))[3]["boxes"]) == 3
    path = tmp_path / "annotations/instances_train.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"annotations": []}), "utf-16")
    assert len(ingest.open(tmp_path)[3]["boxes"]) == 0


def test_check_counts_objects_and_flaws(tmp_path, cli):
    turn_by_exif(write_coco(tmp_path, flawed) / "train/103.png")
    result = cli("check", tmp_path, "--masks", status=1)
    assert [entry["name"][-7:] for entry in result["bad"]] == ["100.png", "103.png"]
    assert sum(result["classes"].values()) == 18 - 3 - 2
    assert [*result["flaws"].values()] == [1, 1, 1]
