"""Videos in manifests, UCF101's lists and shards. Their frames are those of a full decode."""

import json

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.transforms import RandomClip
from tests.support import buckets
from tests.support.layouts import parquet, png, tar, write
from tests.support.videos import decoded, write_video

HEADER = "label,youtube_id,time_start,time_end,split,is_cc\n"
IDS = "--7VUM9MKg4", "_a.b_000001"
KINETICS = HEADER + f"air drumming,{IDS[0]},1,2,train,0\nzumba,{IDS[1]},3,4,train,1\n"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The bytes and frames of two videos of 4.4 s and two of 1 s, at 25 frames a second."""
    folder, counts = tmp_path_factory.mktemp("videos"), (110, 110, 25, 25)
    paths = [write_video(folder / f"{n}.mp4", count=c, seed=n) for n, c in enumerate(counts)]
    return [path.read_bytes() for path in paths], [*map(decoded, paths)]


def assert_frames(source, expected):
    assert len(source) == len(expected)
    for number, frames in enumerate(expected):
        assert np.array_equal(source[number]["video"], frames)


def assert_clips(source, expected):
    recipe = ingest.Recipe([RandomClip(4, 2)], layout="channels_last")
    with ingest.Loader(source, recipe, batch_size=len(source)) as loader:
        (batch,) = loader
    for index, numbers, clip in zip(batch["index"], batch["frames"], batch["video"], strict=True):
        assert np.array_equal(clip, expected[index][numbers])
    return batch


@pytest.mark.parametrize("table", ["train.csv", "annotations/train.csv"])
@pytest.mark.parametrize("folders", [("train", "train"), ("train/air_drumming", "train/zumba")])
@pytest.mark.parametrize("files", ["whole", "trimmed", "both"])
def test_kinetics(tmp_path, made, table, folders, files):
    data, frames = made
    names = [f"{folder}/{name}" for folder, name in zip(folders, IDS, strict=True)]
    whole = [(f"{names[0]}.mp4", data[0], frames[0][25:50])]
    whole += [(f"{names[1]}.mp4", data[1], frames[1][75:100])]
    trimmed = [(f"{names[0]}_000001_000002.mp4", data[2], frames[2])]
    trimmed += [(f"{names[1]}_000003_000004.mp4", data[3], frames[3])]
    chosen = {"whole": whole, "trimmed": trimmed, "both": [whole[0], trimmed[1]]}[files]
    write(tmp_path, {table: KINETICS}, {name: content for name, content, _ in chosen})
    for source in (ingest.open(tmp_path, split="train"), ingest.open(tmp_path / table)):
        assert_frames(source, [own for _, _, own in chosen])
        assert source.classes == ["air drumming", "zumba"] and source.labels.tolist() == [0, 1]
    assert_frames(ingest.open(tmp_path, split="train", label=False), [c[2] for c in chosen])


def test_files_that_are_trimmed_but_not_named_so(tmp_path, made):
    data, frames = made
    write(tmp_path, {"train.csv": KINETICS, f"{IDS[0]}.mp4": data[2], f"{IDS[1]}.mkv": data[3]})
    assert_frames(ingest.open(tmp_path), frames[2:])
    with pytest.raises(ingest.SampleError, match="no frames from 3 to 4 s"):
        ingest.open(tmp_path, trimmed=False)[1]
    write(tmp_path, {f"{IDS[0]}.mp4": data[0]})
    with pytest.raises(ingest.SourceError, match=r"two ways.*3 to 4 s.*trimmed=True"):
        ingest.open(tmp_path)
    assert_frames(ingest.open(tmp_path, trimmed=True), [frames[0], frames[3]])


def test_kinetics_lost_videos_and_unlabelled_tests(tmp_path, made):
    data, frames = made
    tests = f"youtube_id,time_start,time_end,split\n{IDS[1]},0,1,test\n"
    write(tmp_path, {"annotations/train.csv": KINETICS, "annotations/test.csv": tests})
    write(tmp_path, {f"train/{IDS[0]}_000001_000002.mp4": data[2]})
    write(tmp_path, {f"test/{IDS[1]}_000000_000001.mp4": data[3]})
    write(tmp_path, {f"replacement/{IDS[0]}_000001_000002.mp4": data[3]})
    with pytest.raises(ingest.SourceError, match=r"video is missing.*_000003_000004.*allow_incom"):
        ingest.open(tmp_path, split="train")
    source = ingest.open(tmp_path, split="train", allow_incomplete=True)
    assert_frames(source, [frames[2]])
    assert len(source.classes) == 2 and source.ignored == {"rows whose video is missing": 1}
    assert_frames(ingest.open(tmp_path, split="test"), [frames[3]])
    assert ingest.splits(tmp_path) == ["test", "train"]


def test_several_parts_of_one_file(tmp_path, made):
    data, frames = made
    rows = "video;label;start_time;end_time;caption\na.mp4;x;0,4;0:01;hi\na.mp4;y;;;ho\n"
    source = ingest.open(write(tmp_path, {"a.mp4": data[0], "parts.csv": rows}))
    assert_frames(source, [frames[0][10:25], frames[0]])
    batch = assert_clips(source, [frames[0]] * 2)
    row = batch["index"].tolist().index(0)
    assert batch["caption"][row] == "hi" and {*batch["frames"][row]} <= {*range(10, 25)}
    write(tmp_path, {"parts.csv": rows.replace("0,4", "0,8")})
    assert ingest.open(tmp_path).fingerprint != source.fingerprint


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("start,end\na.mp4,x,2,1", "line 2: it starts at 2, and ends at 1"),
        ("start,end\na.mp4,x,-1,soon", "line 2: '-1' is no time"),
        ("start,end\na.mp4,x,25,50", "two ways.*seconds"),
        ("start_frame,end_frame\na.mp4,x,25,50", "'start_frame'.*time_start and time_end"),
    ],
)
def test_times_that_cannot_be_read(tmp_path, made, rows, message):
    write(tmp_path, {"a.mp4": made[0][0], "train.csv": f"path,label,{rows}"})
    for location in (tmp_path, tmp_path / "train.csv"):
        with pytest.raises(ingest.SourceError, match=message):
            ingest.open(location)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "v/my clip.mp4 7\r\nv/b.MP4 3\r\n"),
        ("train_list.txt", "my clip.mp4 7\nb.MP4 3\n"),
        ("train.tsv", "video_id\tlabel\nmy clip\t7\nb\t3\n"),
        (
            "metadata.jsonl",
            '{"file_name": "v/my clip.mp4", "label": 7}\n{"file_name": "v/b.MP4", "label": 3}',
        ),
    ],
)
def test_plain_lists(tmp_path, made, name, text):
    data, frames = made
    write(tmp_path, {name: text, "v/my clip.mp4": data[2], "v/b.MP4": data[3]})
    for source in map(ingest.open, (tmp_path, tmp_path / name)):
        assert_frames(source, frames[2:])
        assert source.labels.tolist() == [7, 3]


def test_a_table_of_frames_that_names_their_videos_stays_one_of_images(tmp_path):
    write(tmp_path, "0.png", {"a.csv": "frame,video,label,start,end\n0.png,a.mp4,x,9,1"})
    assert [*ingest.open(tmp_path).schema] == ["image", "label"]


def test_a_table_whose_labels_differ_from_the_folders(tmp_path, made):
    files = dict(zip(("a/0.mp4", "a/1.mp4", "b/2.mp4"), made[0], strict=False))
    write(tmp_path, files, {"labels.csv": "path,label\na/0.mp4,x\na/1.mp4,y\nb/2.mp4,x"})
    with pytest.raises(ingest.SourceError, match=r"two ways.*format='manifest'"):
        ingest.open(tmp_path)
    assert ingest.open(tmp_path, format="manifest").labels.tolist() == [0, 1, 0]
    assert ingest.open(tmp_path, format="class_folders").labels.tolist() == [0, 0, 1]


@pytest.fixture
def ucf(tmp_path, made):
    hammer, hair = "Hammering/v_Hammering_g01_c01.avi", "HammerThrow/v_HammerThrow_g08_c01.avi"
    lists = {
        "classInd": "1 Archery\r\n2 Hammering\r\n3 HammerThrow\r\n",
        "trainlist01": f"{hair} 3\r\n",
        "testlist01": f"{hammer}\r\n",
        "trainlist02": f"{hammer} 2\r\n",
        "testlist02": f"{hair}\r\n\r\n",
    }
    videos = {f"UCF-101/{hammer}": made[0][2], f"UCF-101/{hair}": made[0][3]}
    return write(tmp_path, videos, {f"ucfTrainTestlist/{n}.txt": t for n, t in lists.items()})


def test_ucf101(ucf, made):
    assert ingest.splits(ucf) == ["test", "train"]
    for source, label in [
        (ingest.open(ucf, split="train"), 2),
        (ingest.open(ucf, split="test"), 1),
        (ingest.open(ucf, split="train", fold=2), 1),
        (ingest.open(ucf / "ucfTrainTestlist/testlist02.txt"), 2),
    ]:
        assert source.classes == ["Archery", "Hammering", "HammerThrow"]
        assert source.labels.tolist() == [label]
        assert_frames(source, [made[1][label + 1]])


def test_ucf101_refusals(ucf):
    with pytest.raises(ingest.SourceError, match="choose one with split="):
        ingest.open(ucf)
    with pytest.raises(ingest.ConfigError, match="fold must be one of 1, 2, not 0"):
        ingest.open(ucf, split="train", fold=0)
    lost = "Archery/a.avi 1\nHammering/v_Hammering_g01_c01.avi"
    for text, message in [(lost, r"missing: .*a\.avi"), (f"{lost} 1", "not fit"), ("?", "line 1")]:
        write(ucf, {"ucfTrainTestlist/trainlist01.txt": text})
        with pytest.raises(ingest.SourceError, match=message):
            ingest.open(ucf, split="train")


def shards(data):
    members = {}
    for n, (key, video) in enumerate(zip(("a", "b.1"), data, strict=True)):
        members |= {f"{key}.mp4": video, f"{key}.cls": b"%d" % n, f"{key}.txt": b"clip %d" % n}
    others = {"label": [0, 1], "caption": ["clip 0", "clip 1"]}
    table = pa.table({"film": [{"bytes": one, "path": None} for one in data], **others})
    features = json.dumps({"info": {"features": {"film": {"_type": "Video"}}}})
    return {
        "0.tar": tar(members),
        "0.tar.gz": tar(members, "w:gz"),
        "0.parquet": parquet({"video": data, **others}),
        "hub.parquet": parquet(table.replace_schema_metadata({"huggingface": features})),
    }


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz", "0.parquet", "hub.parquet"])
def test_shards(tmp_path, made, name):
    data, frames = made
    source = ingest.open(write(tmp_path, {name: shards(data[:2])[name]}))
    batch = assert_clips(source, frames)
    assert batch["caption"] == [f"clip {n}" for n in batch["index"]]
    assert batch["label"].tolist() == batch["index"].tolist()


@pytest.mark.parametrize("name", ["0.tar", "0.parquet"])
def test_shards_with_videos_and_images(tmp_path, made, name):
    video = made[0][2]
    both = tar({"a.mp4": video, "a.png": png()}), parquet({"video": [video], "image": [png()]})
    write(tmp_path, {name: both[name != "0.tar"]})
    with pytest.raises(ingest.SourceError, match=r"both videos.*media='videos'"):
        ingest.open(tmp_path)
    assert_frames(ingest.open(tmp_path, media="videos"), [made[1][2]])
    assert ingest.open(tmp_path, media="images")[0]["image"].shape == (4, 4, 3)


def test_in_a_bucket(tmp_path, made, ucf, monkeypatch):
    data, frames = made
    write(tmp_path, {f"shards/{name}": content for name, content in shards(data[:2]).items()})
    write(
        tmp_path / "k", {"train.csv": KINETICS, f"{IDS[0]}.mp4": data[0], f"{IDS[1]}.mp4": data[1]}
    )
    with buckets.serving() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        uri = bucket.upload(tmp_path, "all")
        for name in ("k", "shards/0.tar", "shards/0.parquet"):
            assert_clips(ingest.open(f"{uri}/{name}"), frames)
        assert_clips(ingest.open(uri, split="test"), frames[2:])
