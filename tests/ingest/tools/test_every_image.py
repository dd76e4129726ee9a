"""`predict` passes over no image, whatever lies beside the splits."""

import pytest

import ingest
from ingest.tools import open_every_image
from tests.support.layouts import names_of, png, tar, write

TAR = tar({"0.png": png()})
YOLO = "0 0.5 0.5 0.5 0.5\n"
NOTES = {"docs/README.md": "Hello", "docs/log.csv": "epoch,loss\n1,0.5", "LICENSE": ""}
MANY = [f"new/{number}.png" for number in range(10)]
# For each: the files whose images are predicted, and the other files.
LAYOUTS = {
    "shards beside folders": (["train/a/0.png", "test/a/0.png", "new/0.tar"], []),
    "images beside folders of shards": (["train/0.tar", "test/0.tar", "new/0.png", "1.png"], []),
    "a few images beside shards": (["train-00.tar", "test-00.tar", "new/0.png"], []),
    "many images beside shards": (["train-00.tar", "test-00.tar", *MANY], []),
    "shards of no split": (["train-00.tar", "test-00.tar", "extra-00.tar"], []),
    "YOLO": (
        ["images/train/0.png", "images/val/0.png", "images/more/0.png", "new/0.png"],
        [{"labels/train/0.txt": YOLO, "labels/val/0.txt": YOLO}],
    ),
    "label maps": (
        ["train/images/0.png", "val/images/0.png", "new/0.png"],
        ["train/masks/0.png", "val/masks/0.png"],
    ),
    "Cityscapes": (
        ["leftImg8bit/train/a/0_leftImg8bit.png", "leftImg8bit/val/a/0_leftImg8bit.png"],
        ["gtFine/train/a/0_gtFine_labelIds.png", "gtFine/val/a/0_gtFine_labelIds.png"],
    ),
}


def files(names):
    return {name: TAR if name.endswith(".tar") else png() for name in names}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_comes_once(tmp_path, layout):
    wanted, others = LAYOUTS[layout]
    source = open_every_image(str(write(tmp_path, files(wanted), NOTES, *others)))
    assert sorted(n.partition("#")[0] for n in names_of(source, tmp_path)) == sorted(wanted)


def test_a_folder_that_cannot_be_opened_is_refused(tmp_path):
    write(tmp_path, files(["train/0.tar", "test/0.tar", "new/0.tar", "new/2.tar"]))
    with pytest.raises(ingest.SourceError, match=r"new/1\.tar is missing.*split="):
        open_every_image(str(tmp_path))
    assert len(open_every_image(str(tmp_path), split="test")) == 1
