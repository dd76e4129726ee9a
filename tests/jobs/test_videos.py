"""The commands and the example, on videos."""

import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import ingest
from ingest import tools
from ingest.tools.checker import videos
from jobs.cli import main
from tests.support.layouts import parquet, write
from tests.support.processes import REPOSITORY, run
from tests.support.videos import decoded, remux, write_classes, write_video


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("videos") / "data", count=4)


@pytest.mark.parametrize("stretch", [1024, 7])
def test_check_decodes_every_frame(tmp_path, classes, cli, monkeypatch, stretch):
    monkeypatch.setattr(videos, "_STRETCH", stretch)
    folder = shutil.copytree(classes, tmp_path / "data")
    remux(folder / "class0/0.mp4", folder / "class1/copy.mkv")
    data = bytearray((folder / "class0/2.mp4").read_bytes())
    write(folder, {"class0/cut.mp4": data[:-900], "class0/empty.mp4": b"", "notes.txt": "Hello"})

    def spoil_the_last(packets):
        packets[-1].update(bytes(packets[-1])[:9].ljust(packets[-1].size, b"\xff"))
        return packets

    remux(write_video(tmp_path / "a.mp4", count=49), folder / "class0/late.mp4", spoil_the_last)
    report = cli("check", folder, "--recipe", "video", status=1)
    bad = {entry["name"].rpartition("/")[2]: entry["reason"] for entry in report["bad"]}
    assert [*bad] == ["cut.mp4", "empty.mp4", "late.mp4"] and "damaged" in bad["late.mp4"]
    assert report["formats"] == {"h264": 5} and report["modes"] == {"25 fps": 5}
    assert report["sizes"] == {"80x48": 3, "80x64": 1, "80x80": 1}
    assert report["classes"] == {"class0": 2, "class1": 3}
    assert report["results"] == {"float32 3x16x224x224": 5}
    assert report["flaws"] == {"videos repeat a frame to fill the recipe's clip": 5}
    assert report["unused"] == {".txt files": ["notes.txt"]}
    (copies,) = report["duplicates"]
    assert [name.rpartition("/")[2] for name in copies["names"]] == ["0.mp4", "copy.mkv"]


def test_check_takes_parts_and_tables(tmp_path, classes, cli):
    video = (classes / "class0/0.mp4").read_bytes()
    rows = "path,label,start,end\na.mp4,x,0,1\na.mp4,x,0.5,1\na.mp4,y,0,1"
    report = cli("check", write(tmp_path / "parts", {"a.mp4": video, "a.csv": rows}))
    assert report["samples"] == 3 and [len(d["names"]) for d in report["duplicates"]] == [2]
    table = write(tmp_path / "table", {"0.parquet": parquet({"video": [video, video[:99], None]})})
    report = cli("check", table, status=1)
    assert [entry["name"][-2:] for entry in report["bad"]] == ["#1", "#2"]


def test_preview_shows_four_frames_of_each_clip(tmp_path, cli):
    path = write_video(tmp_path / "data/a.mp4", count=61, sides=(256, 256))
    cli("preview", path.parent, "--eval", "--output", tmp_path / "sheet.png")
    sheet, frames = np.asarray(Image.open(tmp_path / "sheet.png")), decoded(path)
    for at, number in enumerate((0, 20, 40, 60)):
        assert np.array_equal(
            sheet[32:256, 8 + 224 * at :][:, :224], frames[number, 16:-16, 16:-16]
        )


@pytest.mark.parametrize("command", ["train", "predict", "features"])
def test_commands_for_images_refuse_videos(tmp_path, classes, cli, capfd, command):
    more = {"predict": ["--model", tmp_path / "run"], "features": ["--model", "resnet18"]}
    arguments = [command, classes, "--output", tmp_path / "out.csv", *more.get(command, ())]
    assert main([*map(str, arguments)]) == 2
    assert re.search("holds videos, .*images", capfd.readouterr().err)
    assert not (tmp_path / "out.csv").exists()


def test_predict_passes_over_videos_beside_the_splits(tmp_path, classes):
    write(tmp_path, "train/a/0.png", "val/a/1.png")
    shutil.copytree(classes, tmp_path / "demos")
    assert len(tools.open_every_image(str(tmp_path))) == 2


def test_pack_reencodes_on_request_and_reports_the_quality(tmp_path, classes, cli, capfd):
    assert cli("pack", classes, "--output", tmp_path / "same")["lossless"]
    arguments = "pack", classes, "--output", tmp_path / "pack", "--reencode"
    result = cli(*arguments)
    assert not result["lossless"] and len(ingest.open(tmp_path / "pack")) == 4
    assert main([*map(str, arguments)]) == 0
    assert f"mean PSNR is {result['psnr']['mean']:.1f} dB" in capfd.readouterr().out


def test_flags_choose_a_reading(tmp_path, classes, cli, capfd):
    video = (classes / "class0/0.mp4").read_bytes()
    write(tmp_path, {"a.mp4": video, "a.csv": "path,label,start,end,caption\na.mp4,x,1,9,hi"})
    assert main(["check", str(tmp_path)]) == 1
    assert re.search("pass --trimmed; .* --no-trimmed", capfd.readouterr().err)
    for flag in ("--trimmed", "--no-trimmed"):
        assert cli("check", tmp_path, flag, "--no-caption")["samples"] == 1


@pytest.mark.slow
def test_the_examples_loss_falls(data, tmp_path, shared_ray):
    for number, path in enumerate(sorted((data / "video/clips").iterdir())):
        (tmp_path / str(number % 4)).mkdir(exist_ok=True)
        (tmp_path / f"{number % 4}/{path.name}").symlink_to(path)
    small = "--size", 32, "--frames", 4, "--epochs", 20
    example = REPOSITORY / "examples/video_with_ray_train.py"
    done = run(
        sys.executable, example, tmp_path, *small, RAY_ADDRESS=shared_ray, RAY_DEDUP_LOGS="0"
    )
    found = (re.findall(rf"rank {rank}: loss (\S+) on 4 clips", done.stdout) for rank in range(2))
    losses = np.array([*found], float)
    assert losses.shape == (2, 20) and losses[:, -5:].mean() < 0.75 * losses[:, :3].mean()
