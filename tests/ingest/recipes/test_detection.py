"""Boxes, masks and keypoints through transforms, recipes and loaders."""

import pickle
import re
import sys

import cloudpickle
import cv2
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import tv_tensors
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import v2

import ingest
from actors.core import library
from ingest import transforms as T
from ingest.frameworks.torch.arrays import TorchLibrary
from ingest.pipeline.numpy import NumpyLibrary
from ingest.recipes import detection
from ingest.tools.preview import sheets
from tests.support.helpers import batch_of, pipeline_of
from tests.support.processes import REPOSITORY, run
from tests.support.scenes import write_coco

FIELDS = "boxes", "box_labels", "crowd", "masks", "keypoints"
EXACT = {"interpolation": "nearest-exact"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return ingest.open(write_coco(tmp_path_factory.mktemp("scenes")), masks=True, keypoints=True)


@pytest.fixture(scope="module")
def people(data):
    return ingest.open(data / "coco", split="val", masks=True, keypoints=True)


def rows(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def everything(source, recipe, **options):
    with ingest.Loader(source, recipe, **{"batch_size": 4} | options) as loader:
        return [row for batch in loader for row in rows(batch)]


def assert_same(ours, theirs, names=None):
    for name in names or theirs:
        assert np.array_equal(ours[name], theirs[name]), name


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("Resize", {"size": 200, "max_size": 250, **EXACT}),
        ("CenterCrop", {"size": (150, 700)}),
        ("Pad", {"padding": [3, 5, 7, 11]}),
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
        ("RandomRotation", {"degrees": (30, 30)}),
        ("RandomAffine", {"degrees": (-10, -10), "scale": (1.3, 1.3), "shear": (8, 8)}),
        ("RandomShortestSize", {"min_size": 300, "max_size": 420, **EXACT}),
        ("ScaleJitter", {"target_size": (300, 200), "scale_range": (1.5, 1.5), **EXACT}),
    ],
)
def test_objects_move_as_in_torchvision(people, name, arguments):
    ours = ingest.Recipe([getattr(T, name)(**arguments)])
    if "interpolation" in arguments:
        arguments = arguments | {"interpolation": v2.InterpolationMode.NEAREST_EXACT}
    theirs = v2.Compose([getattr(v2, name)(**arguments), v2.ClampBoundingBoxes("hard")])
    for sample in filter(lambda sample: len(sample["boxes"]), (people[i] for i in (7, 8, 9))):
        sides, result = sample["image"].shape[:2], ours(sample)
        # torchvision flips points about pixel centres, and scales them about corners.
        shift = 0.5 * ("Flip" in name)
        boxes, masks, points = theirs(
            tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=sides),
            tv_tensors.Mask(sample["masks"].view(np.uint8)),
            tv_tensors.KeyPoints(sample["keypoints"][..., :2] - shift, canvas_size=sides),
        )
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1).numpy()
        assert np.allclose(result["boxes"], boxes.numpy()[kept], atol=0.01)
        masks = masks.numpy()[kept] > 0
        assert (result["masks"] != masks).sum() <= 0.002 * masks.sum()
        order = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15] if shift else slice(None)
        points = points.numpy()[kept][:, order] + shift
        visibility = sample["keypoints"][kept][:, order, 2]
        visibility *= ((points >= 0) & (points <= masks.shape[:0:-1])).all(2)
        expected = np.dstack([points * (visibility[..., None] > 0), visibility])
        assert np.allclose(result["keypoints"], expected, atol=0.01)


CHAINS = {
    "ssd": [T.RandomZoomOut(), T.RandomIoUCrop(), T.Resize((90, 70), **EXACT)],
    "jitter": [T.LargeScaleJitter(96, (0.7, 2), **EXACT)],
    "letterbox": [T.Letterbox((80, 128), 0, **EXACT), T.RandomVerticalFlip()],
    "crops": [T.RandomResizedCrop(64, **EXACT), T.RandomCrop(64, padding=9)],
    "warps": [T.RandomAffine(40, (0.1, 0.1)), T.RandomRotation(20, expand=True), T.CenterCrop(80)],
    "perspective": [T.RandomPerspective(0.4, 1, "nearest"), T.CenterCrop(80)],
    "mosaic": [T.Mosaic(128, p=0.8, fill=0, **EXACT)],
}


@pytest.mark.parametrize("name", CHAINS)
def test_objects_stay_on_their_pixels(scenes, name):
    recipe, seen = ingest.Recipe([*CHAINS[name], T.RandomHorizontalFlip()]), 0
    for row in (row for seed in range(3) for row in everything(scenes, recipe, seed=seed)):
        assert len({len(row[field]) for field in FIELDS}) == 1
        height, width = row["image"].shape[1:]
        covered = np.zeros((3, height, width), bool)
        for box, label, _, mask, points in zip(*map(row.get, FIELDS), strict=True):
            assert 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height
            covered[label] |= mask
            if mask.any():
                x, y, across, down = cv2.boundingRect(mask.view(np.uint8))
                slack = box * [-1, -1, 1, 1] - np.array([-x, -y, x + across, y + down])
                assert slack.min() > -1.01 and (
                    name in ("warps", "perspective") or slack.max() < 1.01
                )
            for x, y, _ in points[points[:, 2] > 0]:
                assert mask[max(int(y) - 1, 0) : int(y) + 2, max(int(x) - 1, 0) : int(x) + 2].any()
            if points[:, 2].all():  # the left eye is still on the same side of the face
                (ax, ay), (bx, by) = points[1:, :2] - points[0, :2]
                assert ax * by - ay * bx < 0
                seen += 1
        painted = row["image"] > 0
        # RandomIoUCrop leaves objects whose centre it cuts off.
        assert not (covered & ~painted).any() and (name == "ssd" or not (painted & ~covered).any())
    assert seen > 3


def test_an_iou_crop_overlaps_a_box_enough(scenes):
    recipe = ingest.Recipe([T.RandomIoUCrop(sampler_options=[0.3]), T.TrackOriginal()])
    for seed in range(12):
        before = scenes[3 + seed % 3 * 4]
        after = recipe(before, seed=seed)
        corner, (height, width) = after["to_original"][:, 2].round(), after["image"].shape[1:]
        window = torch.tensor([[*corner, *np.add(corner, [width, height])]])
        assert box_iou(window, torch.tensor(before["boxes"])).max() >= 0.3 - 1e-6
        centres = before["boxes"].reshape(-1, 2, 2).mean(1) - corner
        inside = ((centres > 0) & (centres < [width, height])).all(1)
        assert after["box_labels"].tolist() == before["box_labels"][inside].tolist()
    assert recipe(scenes[0])["image"].shape[1:] == scenes[0]["image"].shape[:2]


def test_small_objects_are_sanitised_away(scenes):
    sample = scenes[3]
    areas = np.diff(sample["boxes"].reshape(-1, 2, 2), axis=1).prod((1, 2))
    result = ingest.Recipe([T.SanitizeBoundingBoxes(min_area=float(areas.max()))])(sample)
    assert_same(result, {field: sample[field][areas == areas.max()] for field in FIELDS})


def test_mosaics_depend_on_seed_epoch_and_id_alone(scenes, executor):
    recipe = detection(style="yolo", size=64)
    with ingest.Loader(scenes, recipe, batch_size=4, seed=3) as loader:
        loader.set_epoch(1)
        first = rows(next(batches := iter(loader)))
        state, rest = loader.state_dict(), [row for batch in batches for row in rows(batch)]
    for row in first + rest:
        assert_same(row, recipe(scenes[row["index"]], seed=3, epoch=1))
    cached = ingest.Recipe(recipe.steps, cache=True)
    with ingest.Loader(scenes, cached, batch_size=1, seed=3, rank=1, world_size=2) as resumed:
        resumed.load_state_dict(state)
        for batch, expected in zip(resumed, rest[1::2], strict=True):
            assert_same(rows(batch)[0], expected)
    assert max(len(row["boxes"]) for row in rest) > 3


def test_a_bad_partner_is_charged_only_as_itself(tmp_path):
    (write_coco(tmp_path) / "train/105.png").write_bytes(b"no image")
    recipe = detection(style="yolo", size=32)
    with ingest.Loader(ingest.open(tmp_path), recipe, batch_size=4, max_errors=1) as loader:
        assert sum(batch["mask"].sum() for batch in loader) == 11
        assert [error.name for error in loader.errors] == [str(tmp_path / "train/105.png")]


@pytest.mark.parametrize("style", ["detr", "yolo", "lsj"])
def test_back_ends_give_the_same_objects(people, style, on):
    recipe = ingest.Recipe(detection(style=style, size=96).steps[:-1])
    ours, theirs = (batch_of(people, recipe, [6, 7, 8], on=where) for where in (on, ()))
    for one, other in zip(rows(ours), rows(theirs), strict=True):
        assert_same(one, other, FIELDS)
        assert np.abs(one["image"] - other["image"].astype(int)).mean() < 2


@pytest.mark.parametrize("style", ["detr", "yolo", "lsj"])
def test_evaluation_leads_back_to_the_original(scenes, style):
    found = everything(
        scenes, detection(train=False, style=style, size=48), batch_size=5, last="pad"
    )
    assert [row["image_id"] for row in found] == [*range(100, 112), 0, 0, 0]
    for row in found[:12]:
        sample, matrix = scenes[row["index"]], row["to_original"]
        back = row["boxes"].reshape(-1, 2) @ matrix[:, :2].T + matrix[:, 2]
        assert np.allclose(back.reshape(-1, 4), sample["boxes"], atol=1e-3)
        assert tuple(row["original_size"]) == sample["image"].shape[:2]
        assert row["masks"].shape[1:] == row["image"].shape[1:]
    assert not any(row["image"].any() or len(row["masks"]) for row in found[12:])


def test_images_of_a_batch_are_padded_to_the_largest_unless_ragged(scenes):
    recipe = detection(size=48)
    apart = everything(scenes, recipe, ragged=["image"])
    for padded, alone in zip(everything(scenes, recipe), apart, strict=True):
        assert_same(alone, recipe(scenes[alone["index"]]))
        height, width = alone["image"].shape[1:]
        for name in ("image", "masks", "pixel_mask"):
            assert np.array_equal(padded[name][..., :height, :width], alone[name])
            assert np.count_nonzero(padded[name]) == np.count_nonzero(alone[name])


def test_batches_are_lists_or_padded_to_max_boxes(scenes):
    recipe = detection(train=False, style="yolo", size=32)
    lists = next(iter(ingest.Loader(scenes, recipe, batch_size=4).torch("cpu")))
    padded = next(iter(ingest.Loader(scenes, recipe, batch_size=4, max_boxes=5)))
    shapes = (4,), (), (), (32, 32), (3, 3)
    types = "float32", "int64", "bool", "bool", "float32"
    for field, shape, dtype in zip(FIELDS, shapes, types, strict=True):
        assert (padded[field].shape, padded[field].dtype) == ((4, 5, *shape), dtype)
        for count, (tensor, row) in enumerate(zip(lists[field], padded[field], strict=True)):
            assert tensor.numpy().dtype == dtype and np.array_equal(tensor, row[:count])
            assert (row[count:] == -(field == "box_labels")).all()
    with pytest.raises(ingest.ConfigError, match=r"103.png: it has 3 objects.*max_boxes=2"):
        everything(scenes, recipe, max_boxes=2)


def test_tensorflow_gets_static_shapes(scenes):
    recipe = detection(train=False, style="lsj", size=32, layout="channels_last")
    dataset = ingest.Loader(scenes, recipe, batch_size=4, max_boxes=5).tensorflow()
    shapes = {name: tuple(spec.shape[1:]) for name, spec in dataset.element_spec.items()}
    assert [shapes[field] for field in FIELDS] == [(5, 4), (5,), (5,), (5, 32, 32), (5, 3, 3)]
    assert shapes["to_original"] == (2, 3)
    assert_same(
        next(iter(dataset)), next(iter(ingest.Loader(scenes, recipe, batch_size=4, max_boxes=5)))
    )
    with pytest.raises(ingest.ConfigError, match="max_boxes"):
        ingest.Loader(scenes, recipe, batch_size=4).tensorflow()


def test_users_may_change_the_objects(scenes):
    def without_red(sample, rng=None):
        return sample | {field: sample[field][sample["box_labels"] != 0] for field in FIELDS}

    flip, sample = T.RandomHorizontalFlip(1), scenes[3]
    expected = without_red(ingest.Recipe([flip])(sample))
    assert_same(ingest.Recipe([T.Map(without_red), flip])(sample), expected)
    sample.update(without_red(dict(sample)))
    assert_same(ingest.Recipe([flip])(sample), expected)
    with pytest.raises(ingest.ConfigError, match="a row for each box"):
        ingest.Recipe([T.Map(lambda s, rng: s | {"boxes": s["boxes"][:1]})])(sample)


def test_recipes_that_do_not_fit_are_refused(scenes, source):
    with pytest.raises(ingest.ConfigError, match="Mosaic works on boxes"):
        ingest.Loader(source, detection(style="yolo"), batch_size=2)
    with pytest.raises(ingest.ConfigError, match="max_boxes"):
        ingest.Loader(source, detection(), batch_size=2, max_boxes=3)
    with pytest.raises(ingest.ConfigError, match="first step"):
        ingest.Recipe([T.Resize(8), T.Mosaic(8)])
    with pytest.raises(ingest.ConfigError, match="first step"):
        T.RandomApply([T.Mosaic(8)])
    with pytest.raises(ingest.ConfigError, match="partners"):
        detection(style="yolo")(dict(scenes[1]))


def mean_precision(truth, results):
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_detr_scores_as_with_its_own_preprocessing(data):
    import transformers
    from PIL import Image

    try:
        model = transformers.DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50"
        ).eval()
        processor = transformers.AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
    except OSError:
        pytest.skip("facebook/detr-resnet-50 has not been downloaded")

    @torch.no_grad()
    def results(image_id, pixels, to_original):
        output = model(pixel_values=pixels)
        scores, labels = output.logits[0].softmax(1)[:, :-1].max(1)
        corners = to_original(box_convert(output.pred_boxes[0], "cxcywh", "xyxy").view(-1, 2))
        boxes = box_convert(corners.view(-1, 4), "xyxy", "xywh")
        found = zip(labels.tolist(), scores.tolist(), boxes.tolist(), strict=True)
        return [
            {"image_id": image_id, "category_id": c, "score": s, "bbox": b} for c, s, b in found
        ]

    truth, theirs, ours = COCO(data / "coco/annotations/instances_val2017.json"), [], []
    for image_id, listed in truth.imgs.items():
        image = Image.open(data / "coco/val2017" / listed["file_name"]).convert("RGB")
        pixels = processor(images=image, return_tensors="pt")["pixel_values"]
        theirs += results(image_id, pixels, torch.tensor(image.size).mul)
    source = ingest.open(data / "coco", split="val")
    for batch in ingest.Loader(source, detection(train=False), batch_size=1).torch("cpu"):
        matrix, size = batch["to_original"][0], torch.tensor(batch["image"].shape[:1:-1])

        def to_original(shares, matrix=matrix, size=size):
            return shares * size @ matrix[:, :2].T + matrix[:, 2]

        ours += results(batch["image_id"].item(), batch["image"], to_original)
    scores = mean_precision(truth, ours), mean_precision(truth, theirs)
    print("mAP with our recipe, and with DETR's processor:", *scores)
    assert scores[1] > 0.35 and abs(scores[0] - scores[1]) < 0.01


@pytest.mark.slow
def test_the_example_learns_under_ray_train(data, shared_ray, resnet18):
    example = REPOSITORY / "examples/with_a_detector.py"
    command = [sys.executable, example, data / "coco", "--size=96", "--epochs=4"]
    printed = run(*command, RAY_ADDRESS=shared_ray, RAY_DEDUP_LOGS="0").stdout
    for rank in (0, 1):
        losses = [*map(float, re.findall(rf"rank {rank}, epoch \d+: loss (\S+)", printed))]
        print(losses)
        assert len(losses) == 4 and losses[-1] < 0.75 * losses[0], losses


def test_torchvisions_own_detection_steps_are_taken(scenes):
    def steps(library, fill):
        zoom, crop = library.RandomZoomOut(fill), library.RandomIoUCrop(sampler_options=[0.1])
        return [zoom, crop, library.RandomShortestSize([40, 50]), library.SanitizeBoundingBoxes(4)]

    theirs = ingest.Recipe(
        v2.Compose([v2.ToImage(), *steps(v2, {tv_tensors.Image: 9, "others": 0})])
    )
    for seed in range(4):
        expected = ingest.Recipe(steps(T, 9))(scenes[3], seed=seed)
        assert_same(theirs(scenes[3], seed=seed), expected, ["image", "boxes", "keypoints"])


def test_a_users_dataset_may_give_objects(scenes):
    items = [{name: scenes[i][name] for name in ("image", *FIELDS[:4])} for i in range(4)]
    items[0]["boxes"] = []
    recipe = detection(style="yolo", size=32)
    pairs = (everything(source, recipe) for source in (ingest.open(items), scenes.select(range(4))))
    for ours, theirs in zip(*pairs, strict=True):
        assert_same(ours, theirs, items[0])
    unlabelled = ingest.open([{name: items[1][name] for name in ("image", "boxes")}])
    with pytest.raises(ingest.ConfigError, match="'boxes' cannot follow"):
        ingest.Recipe([T.RandomHorizontalFlip(1)])(unlabelled[0])


@pytest.mark.parametrize("bits", [0, 256, 512])
def test_the_core_pads_as_numpy_and_torch_do(bits):
    rng = np.random.default_rng(0)
    sides = rng.integers(1, 60, (9, 2))
    images = [rng.integers(256, size=(*two, 3), dtype=np.uint8) for two in sides]
    offset, scale = coefficients = tuple(rng.random((2, 3), np.float32))
    expected = np.zeros((9, 3, 61, 67), np.float32)
    for planes, image in zip(expected, images, strict=True):
        planes[:, : len(image), : image.shape[1]] = ((image - offset) * scale).transpose(2, 0, 1)
    library.load().cpu_limit_vectors(bits)
    try:
        for finisher in (NumpyLibrary(), TorchLibrary(torch.device("cpu"))):
            assert np.array_equal(finisher.padded(images, (61, 67), coefficients, 1), expected)
    finally:
        library.load().cpu_limit_vectors(512)


def test_preview_draws_the_objects(tmp_path, cli):
    def sheet(name, *flags):
        flags = "--recipe", "detection", "--style", "yolo", "--size", 64, "--index", 3, *flags
        cli("preview", tmp_path / "coco", "--output", tmp_path / name, *flags)
        return cv2.imread(str(tmp_path / name)).astype(int)

    write_coco(tmp_path / "coco")
    boxes = sheet("boxes.png", "--eval")
    assert (boxes[..., ::-1] == sheets.COLOURS[1]).all(2).sum() > 100  # the first box's outline
    assert 20 < (sheet("points.png", "--eval", "--keypoints") != boxes).any(2).sum() < 500
    assert (sheet("masks.png", "--eval", "--masks") != boxes).any(2).sum() > 2000
    assert (sheet("mosaic.png") != boxes).any()


def test_workers_get_no_annotations_but_their_tickets(tmp_path):
    def many(index):
        index["annotations"] *= 200

    source = ingest.open(write_coco(tmp_path, many), masks=True)
    sent = pipeline_of(source, detection(style="yolo"))
    assert len(cloudpickle.dumps(sent)) < 10_000 < 50_000 < len(cloudpickle.dumps(source))
    assert len(pickle.dumps(source[0])) < 50_000


def test_a_ray_dataset_holds_the_loaders_objects(scenes, shared_ray):
    recipe = detection(style="yolo", size=32)
    found = ingest.Loader(scenes, recipe, batch_size=4).to_ray_dataset().take_all()
    assert len(found) == 12
    for row in found:
        assert_same(row, recipe(scenes[row["index"]]), ["image", *FIELDS])
