import io
import json
import shutil

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import ingest
from jobs.cli import _COMMANDS
from tests.support.helpers import write_photos
from tests.support.layouts import write
from tests.support.processes import BIN, run
from tests.support.writers import write_volumes


def test_check_finds_damage_and_duplicates_and_its_list_leaves_them_out(data, cli, tmp_path):
    root = shutil.copytree(data / "imagenet", tmp_path / "set")
    photo = min((root / "train/dog").iterdir())
    jpeg, folder = photo.read_bytes(), photo.parent
    early = jpeg[: len(jpeg) // 2] + b"\xff\xd9"
    Image.open(io.BytesIO(early)).load()  # Pillow lets it pass
    Image.open(photo).save(root / "val/dog/copy.png")
    png = bytearray((root / "val/dog/copy.png").read_bytes())
    png[-14] ^= 1  # in the last chunk's checksum
    damaged = {
        "early.jpg": early,
        "early_behind_a_warning.jpg": early.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        "cut.jpg": jpeg[:5000],
        "page.jpg": b"<html>",
        "checksum.png": png,
    }
    for name, content in damaged.items():
        (folder / name).write_bytes(content)
    report = cli("check", root, status=1)
    assert {entry["name"] for entry in report["bad"]} == {str(folder / name) for name in damaged}
    assert all(entry["reason"] for entry in report["bad"]) and report["samples"] == 153 + 6
    twins = [str(photo), str(root / "val/dog/copy.png")]
    assert report["duplicates"] == [{"names": twins, "splits": ["train", "val"]}]
    assert report["splits"]["val"]["classes"]["dog"] == len([*(root / "val/dog").iterdir()])
    assert report["formats"] == {"JPEG": 153, "PNG": 1} and sum(report["modes"].values()) == 154
    assert report["sizes"]["{}x{}".format(*Image.open(photo).size)] >= 2
    (tmp_path / "report.json").write_text(json.dumps(report))
    for exclude in (report, report["bad"], tmp_path / "report.json", [f"dog/{n}" for n in damaged]):
        assert len(ingest.open(root, split="train", exclude=exclude)) == 123
    assert cli("check", root, "--exclude", tmp_path / "report.json")["bad"] == []


def test_check_and_pack_refuse_each_jpeg_with_a_lost_sector(data, cli, tmp_path):
    (root := tmp_path / "set").mkdir()
    for number, photo in enumerate(sorted(data.glob("imagenet/train/*/*"))[:40]):
        content = bytearray(photo.read_bytes())
        content[len(content) // 3 : len(content) // 3 + 512] = bytes(512)
        (root / f"{number}.jpg").write_bytes(content)
    found = {entry["name"] for entry in cli("check", root, status=1)["bad"]}
    for file in root.iterdir():
        try:
            simplejpeg.decode_jpeg(file.read_bytes(), strict=True)
        except ValueError:
            assert str(file) in found
        if str(file) not in found:
            file.unlink()
    assert "--exclude" in cli("pack", root, tmp_path / "pack", status=1)["error"]


def test_check_fails_on_copies_across_splits_and_its_list_leaves_them_out(cli, tmp_path):
    root = tmp_path / "set"
    shades = {"train": [0, 0, 1, 2], "val": [1, 3, 4, 4], "test": [2, 3, 5]}
    for split, values in shades.items():
        (root / split / "a").mkdir(parents=True)
        for number, value in enumerate(values):
            Image.new("L", (4, 4), value).save(root / split / f"a/{number}.png")
    assert cli("check", root, "--split", "val")["leaked"] == []
    report = cli("check", root, status=1)
    leaked = {entry["name"].removeprefix(f"{root}/") for entry in report["leaked"]}
    assert leaked == {"val/a/0.png", "test/a/0.png", "test/a/1.png"} and report["bad"] == []
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert cli("check", root, "--exclude", tmp_path / "report.json")["samples"] == 8


def test_preview_replaces_only_its_own_sheet(cli, tmp_path):
    photos, sheet = write_photos(tmp_path / "photos", 4), tmp_path / "sheet.jpg"
    for epoch in (0, 1):
        cli("preview", photos, "--output", sheet, "--epoch", epoch)
    shutil.copy(photo := photos / "class0/000.jpg", sheet)
    assert "--overwrite" in cli("preview", photos, "--output", sheet, status=2)["error"]
    (tmp_path / "list.csv").write_text("path,label\nphotos/class0/000.jpg,a\n")
    refused = cli("preview", tmp_path / "list.csv", "--output", photo, "--overwrite", status=2)
    assert "only read" in refused["error"] and sheet.read_bytes() == photo.read_bytes()
    assert "only read" in cli("check", photos, "--cache-dir", photos / "cache", status=2)["error"]
    cli("preview", photos, "--output", sheet, "--overwrite")
    assert sheet.read_bytes() != photo.read_bytes()


def test_check_passes_odd_but_valid_files(data, cli):
    names = {
        entry["name"].rpartition("/")[2] for entry in cli("check", data / "odd", status=1)["bad"]
    }
    assert {name for name in names if not name.endswith("12.jpg")} == {
        # These use at most 12 of their 16 bits, which needs pixels="stored".
        *(f"16bit.{kind}.tif" for kind in ("cropped", "MM.cropped", "deflate")),
        "hpredict_cmyk.tiff",
        "rgb32f_bw.tiff",
    }


def test_check_reports_unpaired_and_unequal_label_maps(data, cli, tmp_path):
    root = shutil.copytree(data / "ade20k/ADEChallengeData2016", tmp_path / "ADEChallengeData2016")
    images, maps = (sorted(root.glob(f"{kind}/training/*")) for kind in ("images", "annotations"))
    maps[0].unlink()
    images[1].unlink()
    Image.new("L", (5, 5)).save(maps[2])
    report = cli("check", root, "--split", "train", status=1)
    assert report["unpaired"] == [str(images[0]), str(maps[1])]
    assert str(maps[2]) in report["bad"][2]["reason"]
    assert len(ingest.open(root, split="train", exclude=report)) == 3
    walls = sum((np.array(Image.open(path)) == 1).any() for path in maps[3:])
    assert report["classes"]["wall"] == walls


def test_check_starts_with_the_reading_and_what_was_left_out(cli, tmp_path):
    names = "train/ant/0.png", "train/ant/notes.txt", "val/ant/0.png", "val/bee/0.png"
    for shade, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), shade, np.uint8)).save(tmp_path / name, "PNG")
    lines = _COMMANDS["check"].describe(cli("check", tmp_path)).splitlines()
    assert lines[0].startswith("read ") and "as class_folders, because" in lines[0]
    at = lines.index("left out of train: 1 not an image")
    assert at <= 2 and "'bee'" in lines[at + 2]


def test_check_looks_at_all_label_maps(cli, tmp_path):
    for kind in "images", "masks":
        (tmp_path / kind).mkdir()
        for number in range(9):
            picture = Image.fromarray(np.eye(8, dtype=np.uint8) * 255 * (number == 1))
            picture.save(tmp_path / kind / f"{number}.png")
    assert "only 0 and 255" in cli("check", tmp_path)["warnings"][0]
    report = cli("check", tmp_path, "--palette", "255=7", "0=0")
    assert report["warnings"] == [] and report["classes"] == {"0": 9, "7": 1}


def test_preview_draws_class_names_in_any_script(cli, tmp_path):
    names = ["猫", "犬", "개", "새", "кот", "пёс", "قط", "دب", "แมว", "หมา", "घर", "जल", "🐱", "🐶"]
    captions = set()
    for number, name in enumerate(names):
        (tmp_path / f"{number}/{name}").mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / f"{number}/{name}/0.png")
        cli("preview", tmp_path / str(number), "--output", tmp_path / "sheet.png")
        captions.add(Image.open(tmp_path / "sheet.png").tobytes())
    assert len(captions) == len(names)


def test_check_spreads_a_large_dataset_over_ray(cifar, shared_ray, cli):
    report = cli("check", cifar)
    assert report["sizes"] == {"32x32": 5000} and len(report["classes"]) == 10


def panel(sheet, number=0):
    return np.array(Image.open(sheet))[32:256, 8 + 224 * number :][:, :224]


def test_preview_replays_the_loaders_own_batch(photos, source, local_workers, cli, tmp_path):
    recipe, sheet = ingest.Recipe(ingest.recipes.imagenet().steps[:-1]), tmp_path / "new/sheet.png"
    with ingest.Loader(source, recipe, batch_size=4, seed=7, rank=1, world_size=3) as loader:
        loader.set_epoch(2, step=5)
        batch = next(iter(loader))
    flags = ["--output", sheet, "--seed", 7, "--batch-size", 4, "--workers", 3]
    for choice in (
        ["--epoch", 2, "--step", 5, "--rank", 1],
        ["--step", 2 * len(loader) + 5, "--rank", 1],
        ["--epoch", 2, "--index", *batch["index"]],
    ):
        assert cli("preview", photos, *flags, *choice)["index"] == batch["index"].tolist()
        assert np.array_equal(panel(sheet), batch["image"][0].transpose(1, 2, 0))
    assert "only read" in cli("preview", photos, "--output", photos / "a.png", status=2)["error"]


@pytest.mark.parametrize("recipe", ["simclr", "ade20k", "spade", "nnunet"])
def test_preview_shows_views_overlays_and_slices(data, cli, tmp_path, recipe):
    folders = {"simclr": data / "imagenet", "nnunet": write_volumes(tmp_path / "volumes")}
    sheet, folder = tmp_path / "sheet.png", folders.get(recipe, data / "ade20k")
    cli("preview", folder, "--recipe", recipe, "--output", sheet, "--index", 1)
    first, second = panel(sheet), panel(sheet, 1)
    assert second.shape == first.shape and second.std() > 5 and (first != second).any()


@pytest.mark.parametrize("name", ["local", pytest.param("ray-data", marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("dali", marks=pytest.mark.slow)])
def test_the_console_is_quiet(no_ray, tmp_path, backend, name):
    photos = write_photos(tmp_path / "photos", 8)
    flags = ["--rounds", 1, "--steps", 3, "--backend", backend, "--device", "cpu"]
    done = run(BIN / "ingest", "bench", photos, *flags, HOME=str(tmp_path), INGEST_EXECUTOR=name)
    assert done.stderr == f"decoding with the {backend} back end on cpu, in workers\n"
    assert done.stdout.splitlines()[-1].startswith("The bottleneck is")


@pytest.mark.parametrize("name", _COMMANDS)
def test_each_command_has_an_example_that_parses(name):
    from jobs.cli import _parser

    example = _COMMANDS[name].EXAMPLE.partition(" >")[0]
    assert _parser().parse_args(example.split()[1:]).command == name


def test_flags_settle_what_open_refuses(cli, tmp_path):
    text = "path,label,split\nphotos/a.png,café,train\nphotos/a.png,café,val"
    write(tmp_path, "photos/a.png", "truth/a.png", {"list.csv": text.encode("cp1252")})
    assert "encoding" in cli("check", tmp_path / "list.csv", status=1)["error"]
    report = cli("check", tmp_path / "list.csv", "--encoding", "cp1252", status=1)
    assert [entry["split"] for entry in report["leaked"]] == ["val"]
    assert [*report["splits"]] == ["train", "val"] and report["classes"] == {"café": 2}
    report = cli("check", tmp_path / "photos", "--label-maps", tmp_path / "truth")
    assert report["splits"][""]["format"] == "pairs"
