"""Lists a tar's members, and groups them into samples by their names."""

import os
import posixpath
import re
import tarfile
from collections import Counter
from typing import IO, Any, NamedTuple

import pyarrow as pa

from actors.blocks.failures import BadSample
from ingest.sources.discovery.walk import is_image_name, is_image_or_video_name
from ingest.sources.readers import compression
from ingest.storage import File, Storage
from ingest.storage.documents import parse_json

_HIDDEN = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/|__[^/]*__($|/))")
_FIELD_OF_PICTURES = re.compile(r"([a-z_][\w-]{0,23}\.)+\w+")
_MOST_KINDS = 64
_MOST_LABEL_BYTES = 1 << 20
_MOST_HEADER_BYTES, _MOST_HEADER_KEYS, _MOST_NAME_LENGTH = 1 << 20, 256, 4096
_MOST_CUTS = 4
_EXTENDED = b"LKxgX"
"""These types of header hold a long name or attributes of the next member."""
_SPAN = pa.list_(pa.int64())


class _Member(NamedTuple):
    name: str
    span: tuple[int, int]
    texts: dict[str, str]
    """The text of each label that the sample may hold, by its name."""


def scan(labels: tuple[str, ...], at_first_dot: bool, storage: Storage, file: File) -> pa.Table:
    with compression.maybe_gzipped(storage, file) as (stream, gzipped):
        samples = _grouped(_read_headers(file, stream, labels, gzipped), labels, at_first_dot)
        kinds = dict.fromkeys(kind for sample in samples.values() for kind in sample)
        if len(kinds) > _MOST_KINDS:
            raise BadSample(
                f"its members have over {_MOST_KINDS} endings; a key ends at a name's first dot"
            )
        found = {"key": pa.array(map(os.fsencode, samples), pa.large_binary())}
        for kind in kinds:
            values = [sample.get(kind) for sample in samples.values()]
            found[kind] = pa.array(values, pa.string() if kind.startswith("text:") else _SPAN)
        return compression.with_unpacked_size(pa.table(found), file, stream, gzipped)


def _cuts(name: str) -> list[tuple[str, str]]:
    """Returns each way to part it into a key and an ending, at its first dot or one of its last."""
    start = name.rfind("/") + 1
    dots = [start + dot.start() for dot in re.finditer(r"\.", name[start:])]
    del dots[1:-_MOST_CUTS]
    return [(name[:at], name[at + 1 :].lower().encode(errors="replace").decode()) for at in dots]


def _grouped(
    members: list[_Member], labels: tuple[str, ...], at_first_dot: bool
) -> dict[str, dict[str, Any]]:
    cuts = [_cuts(member.name) for member in members]
    dotted = set() if at_first_dot else _keys_with_dots(cuts, labels)
    samples: dict[str, dict[str, Any]] = {}
    for member, ways in zip(members, cuts, strict=True):
        key, ending = next((way for way in ways[::-1] if way[0] in dotted), ways[0])
        sample = samples.setdefault(key, {})
        if f"member:{ending}" in sample:
            raise BadSample(f"it holds {member.name} twice, again at byte {member.span[0]:,}")
        sample[f"member:{ending}"] = member.span
        for name, text in member.texts.items():
            if name == ending or (ending == "json" and name.startswith("json.")):
                sample[f"text:{name}"] = text
    return samples


def _is_media(ending: str) -> bool:
    return is_image_or_video_name(f".{ending}")


def _keys_with_dots(cuts: list[list[tuple[str, str]]], labels: tuple[str, ...]) -> set[str]:
    """Returns the stems of pictures like `shot 10.15.jpg`, but not of fields like `7.seg.png`."""
    pictures = [ways for ways in cuts if len(ways) > 1 and _is_media(ways[-1][1])]
    if not pictures:
        return set()
    plain = [ways[0] for ways in cuts if len(ways) == 1]
    keys = {key for key, _ in plain}
    described = {key for key, ending in plain if not _is_media(ending)}
    endings = Counter(ending for ways in pictures for _, ending in ways[:-1])
    stems = Counter(ways[-1][0] for ways in cuts)
    found = set()
    for ways in pictures:
        stem = ways[-1][0]
        is_field = ways[0][0] in described and stems[stem] == 1
        for key, ending in ways[:-1]:
            is_usual = endings[ending] > 1 or key in keys or stems[key]
            is_field |= ending in labels or bool(is_usual and _FIELD_OF_PICTURES.fullmatch(ending))
        if not is_field:
            found.add(stem)
    return found


class StrictInfo(tarfile.TarInfo):
    """Refuses a damaged or missing header, which tarfile takes for the archive's end."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        if self.type in _EXTENDED and self.size > _MOST_HEADER_BYTES:
            raise BadSample(
                f"the name or attributes at byte {self.offset:,} are over the limit of 1 MiB"
            )
        member = super()._proc_member(archive)  # type: ignore[misc]
        if len(member.name) > _MOST_NAME_LENGTH or len(member.pax_headers) > _MOST_HEADER_KEYS:
            raise BadSample(
                f"the member at byte {self.offset:,} is over the limit of {_MOST_NAME_LENGTH} "
                f"letters in a name, or {_MOST_HEADER_KEYS} attributes"
            )
        return member

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _read_headers(
    file: File, stream: IO[bytes], labels: tuple[str, ...], gzipped: bool
) -> list[_Member]:
    members, at = [], 0
    try:
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=StrictInfo) as archive:
            for member in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]
                at = member.offset
                if gzipped:
                    compression.check_unpacked(member.offset_data + member.size, file)
                name = posixpath.basename(member.name)
                if member.isdir() or "." not in name or _HIDDEN.search(member.name):
                    continue
                if not member.isreg() or member.issparse():
                    raise BadSample(f"{member.name} at byte {at:,} is a link or a sparse file")
                texts = _label_texts(stream, member, labels)
                members.append(_Member(member.name, (member.offset_data, member.size), texts))
        # A header that was wiped, or two archives joined, would end it early without a word.
        at = stream.tell()
        while rest := stream.read(_MOST_LABEL_BYTES):
            if gzipped:
                compression.check_unpacked(stream.tell(), file)
            if rest.strip(b"\0"):
                raise ValueError("data follows its end marker")
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise BadSample(f"it is damaged or cut short after byte {at:,}: {error}") from None
    return members


def _label_texts(
    stream: IO[bytes], member: tarfile.TarInfo, labels: tuple[str, ...]
) -> dict[str, str]:
    """Reads labels. One is a whole member, or with a name like "json.class", a key in a member."""
    name = member.name.lower()
    keys = [label for label in labels if label.startswith("json.") and name.endswith(".json")]
    whole = [label for label in labels if name.endswith(f".{label}")]
    if is_image_name(name) or member.size > _MOST_LABEL_BYTES or not (keys or whole):
        return {}
    text = stream.read(member.size).decode().strip()
    if not keys:
        return dict.fromkeys(whole, text)
    try:
        document = parse_json(text)
    except ValueError as error:
        raise BadSample(f"{member.name} cannot be read as JSON: {error}") from None
    values = {f"json.{k}".lower(): v for k, v in document.items()} if type(document) is dict else {}
    return {key: str(values[key]) for key in keys if values.get(key) is not None}
