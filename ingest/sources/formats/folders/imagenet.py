"""ImageNet and Tiny ImageNet, whose validation images lie in one folder and labels in a file."""

import io
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import PATH, Walker, stem_of
from ingest.sources.formats.folders import folders
from ingest.sources.formats.webdataset.tar_members import StrictInfo
from ingest.sources.labels.classes import make_labels, shared_names
from ingest.sources.readers.files import FileCatalog
from ingest.sources.split_names import match_split, split_meant, summarise
from ingest.storage import reading
from ingest.storage.documents import described_by, read_text

_KAGGLE = "ILSVRC/Data/CLS-LOC"
_DEVKIT, _TRUTH = "ILSVRC2012_devkit_t12", "ILSVRC2012_validation_ground_truth.txt"
_ROW = re.compile(r"^\W*([\w-]+)(?:\.\w+)?\W+(n\d+)", re.MULTILINE)
_MOST_DEVKIT_BYTES = 64 << 20

ClassOfImage = dict[str, str]
"""A map from an image's stem to its WordNet id."""


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if inner := location.find(_KAGGLE, _KAGGLE.partition("/")[2]):
        location = inner.of_split or inner
        if not (location.images and split_meant(location.name) == "val" and _answers_for(location)):
            for found in folders.FORMAT.recognise(location):
                reason = f"its splits lie in {_KAGGLE}"
                yield found._replace(format="imagenet", evidence=Evidence.LAYOUT, reason=reason)
    if split_meant(location.name) != "val" or request.label == () or request.names_columns:
        return
    images = location if location.images else location.find("images")
    if images and images.images and (answers := _answers_for(location)):
        reason = f"{location.storage.uri(answers[0])} has its labels"
        yield Reading("imagenet", Evidence.DESCRIPTION, reason, partial(_open, location, *answers))


FORMAT = Format(("imagenet",), _recognise)


def _answers_for(val: Location) -> tuple[str, Callable[[Location, str], ClassOfImage]] | None:
    root = val.above
    tops = [root.above.above.above] if root.name == "CLS-LOC" else []
    for location in (val, root, *tops):
        for name, read in _FILES.items():
            if path := location.file(name):
                return path, read
        if (data := location.find(f"{_DEVKIT}/data")) and _TRUTH in data.files:
            return data.path, _from_devkit
    return None


def _open(val: Location, path: str, read: Callable[[Location, str], ClassOfImage]) -> Catalog:
    request = val.request
    storage = val.storage
    walker = Walker(val.storage)
    images = walker.images_below(val.path, "")
    answers = read(val, path)
    names = [os.fsdecode(name) for name in images[PATH].to_pylist()]
    stems = [stem_of(os.path.basename(name)) for name in names]
    if unknown := set(stems) - answers.keys():
        raise SourceError(f"{storage.uri(path)} has no label for {summarise(unknown, 3)}")
    absent = [*answers.keys() - {*stems}]
    walker.ignored.update(request.leave_out(storage.uri(path), "labels without an image", absent))
    by_split = {s: val.above.below(s).folders for s in match_split("train", val.above.folders)}
    classes = request.classes or shared_names(val.where, {**by_split, "val": [*answers.values()]})
    column = pa.array([answers[stem] for stem in stems], pa.large_string())
    labels = make_labels({"label": column}, classes, lambda row: storage.uri(val.join(names[row])))
    return FileCatalog(request, val.path, images, labels, ignored=walker.ignored)


def _from_rows(val: Location, path: str) -> ClassOfImage:
    return dict(_ROW.findall(read_text(val.storage, path)))


def _from_lines(val: Location, path: str) -> ClassOfImage:
    return _in_order(read_text(val.storage, path).split())


def _in_order(names: list[str]) -> ClassOfImage:
    return {f"ILSVRC2012_val_{number:08}": name for number, name in enumerate(names, 1)}


def _from_devkit(val: Location, path: str) -> ClassOfImage:
    """Reads the devkit's answers, whose class numbers follow the order of its `meta.mat`."""
    try:
        from scipy.io import loadmat
        from scipy.io.matlab import MatReadError
    except ImportError:
        raise ConfigError(f"reading {_DEVKIT} needs a library: pip install scipy") from None
    storage, wanted = val.storage, ("meta.mat", _TRUTH)
    with reading(storage.uri(path)), described_by(storage.uri(path), "ImageNet's devkit"):
        try:
            if path.lower().endswith(".tar.gz"):
                stream = storage.stream(storage.file(path))
                with tarfile.open(fileobj=stream, tarinfo=StrictInfo) as archive:
                    members = (archive.extractfile(f"{_DEVKIT}/data/{name}") for name in wanted)
                    meta, truth = (m.read(_MOST_DEVKIT_BYTES) if m else b"" for m in members)
            else:
                files = storage.files(f"{path}/{name}" for name in wanted)
                meta, truth = (storage.load_whole(file, bytes) for file in files)
            synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        except (tarfile.TarError, MatReadError, OSError, EOFError) as error:
            raise ValueError(error) from None
        names = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return _in_order([names[int(number)] for number in truth.split()])


_FILES = {
    "val_annotations.txt": _from_rows,
    "LOC_val_solution.csv": _from_rows,
    "imagenet_2012_validation_synset_labels.txt": _from_lines,
    f"{_DEVKIT}.tar.gz": _from_devkit,
}
