"""What users hold: a catalog, with the arguments of its wrappers checked."""

import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from actors.kinds.objects import BOXES
from actors.kinds.schema import Schema
from ingest import arguments
from ingest.errors import ConfigError, SampleError
from ingest.sources.catalog import Catalog
from ingest.sources.sample import Origin, Sample
from ingest.sources.scan import class_ids, survey
from ingest.sources.stratify import stratified
from ingest.sources.wrappers.balance import Balance
from ingest.sources.wrappers.filter import filtered
from ingest.sources.wrappers.mix import Mix
from ingest.sources.wrappers.selection import Selection

T = TypeVar("T")


class Source:
    """Samples with the ids 0 to len - 1. It pickles cheaply, so list once and pass it around.

    >>> print(len(source), source.classes[source[0]["label"]])
    123 bird
    >>> source.select(range(10))
    <ingest.Source: 10 samples, 8 classes>
    >>> len(source.filter(lambda label: label == 0))
    16
    """

    def __init__(self, catalog: Catalog, format: str | None = None, reason: str = "") -> None:
        self.catalog = catalog
        self.format, self.reason = format, reason
        """How `open` read the location, and why."""

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of their ids, or None."""
        return self.catalog.classes

    @classes.setter
    def classes(self, names: list[str] | None) -> None:
        self.catalog.classes = names

    @property
    def schema(self) -> Schema:
        """The samples' fields, as a mapping from each name to its kind.

        >>> list(source.schema), source.schema.has_objects
        (['image', 'label'], False)
        """
        return self.catalog.schema

    @property
    def fingerprint(self) -> str:
        """A digest of the samples' names and labels, which stays the same when the data moves."""
        return self.catalog.fingerprint

    @property
    def version(self) -> str:
        """A digest that changes whenever a file does."""
        return self.catalog.version()

    @property
    def category_ids(self) -> list[int | str] | None:
        """For each class of a COCO file, the file's own id, which pycocotools wants. Else None.

        >>> ingest.open("data/coco", split="val").category_ids[-3:]
        [88, 89, 90]
        """
        ids = getattr(self.catalog.schema.get(BOXES), "category_ids", None)
        return [*ids] if ids and len(ids) == len(self.classes or ()) else None

    @property
    def ignored(self) -> Mapping[str, int]:
        """How many files and folders the listing left out, by reason."""
        return self.catalog.ignored

    @property
    def labels(self) -> np.ndarray | None:
        """Every sample's class id, or None if the labels are no classes. No image is decoded.

        A sample without a class has the id -1.

        >>> np.bincount(source.labels)
        array([16, 16, 13, 14, 16, 16, 16, 16])
        """
        ids = class_ids(self.catalog) if len(self) else np.empty(0)
        return None if ids is None else np.array(ids, np.int64)

    def __len__(self) -> int:
        return len(self.catalog)

    def __getitem__(self, i: int) -> dict[str, Any]:
        """Returns a dict with `image`, `index`, and any `label` and columns.

        The image is decoded and upright, as H,W,C.
        """
        i = operator.index(i)
        if -len(self) <= i < 0:
            i += len(self)
        origin = Origin(
            self.name(i), self.catalog.schema, len(self.classes or ()), (self.catalog, i)
        )
        return Sample(self.catalog.read([i]), origin)

    def name(self, i: int) -> str:
        """Returns where a sample lies.

        Args:
            i: The sample's id.

        Raises:
            IndexError: There is no such sample.
        """
        if not 0 <= operator.index(i) < len(self):
            hint = " (-1 marks a filler row)" if i == -1 else ""
            raise IndexError(f"sample id {i} is not in 0..{len(self) - 1}{hint}")
        return self.catalog.name(int(i))

    def select(self, ids: Iterable[int]) -> "Source":
        """Returns a source of some of the samples, renumbered from 0.

        Args:
            ids: Their ids, in the order that they are to have.

        Raises:
            ConfigError: An id is no integer, or out of range.
        """
        chosen = np.array(ids if hasattr(ids, "__array__") else list(ids))
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise ConfigError(
                f"select takes a list of integer ids, not {chosen.dtype} of shape {chosen.shape}"
            )
        if (outside := chosen[(chosen < 0) | (chosen >= len(self))]).size:
            raise ConfigError(f"select: sample id {outside[0]} is not in 0..{len(self) - 1}")
        return Source(Selection(self.catalog, chosen))

    def split(self, shares: Sequence[float], *, seed: int = 0) -> list["Source"]:
        """Returns disjoint sources that cover this one, each class within a sample of its share.

        Args:
            shares: They add up to 1, or are counts that add up to the length.
            seed: It fixes which samples go where.

        >>> train, held_out = source.split([0.8, 0.2], seed=0)
        >>> len(train) + len(held_out)
        123
        """
        if isinstance(shares, str) or not hasattr(shares, "__len__"):
            raise ConfigError(f"split takes a list of shares, such as [0.8, 0.2], not {shares!r}")
        numbers = [arguments.number("a share", share, 0) for share in shares]
        if not any(numbers) or not (abs(sum(numbers) - 1) < 1e-6 or sum(numbers) == len(self)):
            raise ConfigError(f"the shares add up to {sum(numbers):g}, not to 1 or {len(self)}")
        exact = [Fraction(number).limit_denominator(10**9) for number in numbers]
        classes = np.zeros(len(self)) if (labels := self.labels) is None else labels
        seed = arguments.integer("seed", seed)
        return [*map(self.select, stratified(classes, [e / sum(exact) for e in exact], seed))]

    def filter(self, predicate: Callable[[Any], Any], *, key: str | None = None) -> "Source":
        """Returns a source of the samples whose labels pass a test.

        Args:
            predicate: It takes a label, which is a class id, numbers or an H,W map, and says
                whether to keep the sample.
            key: A name under which the answers are kept between runs, until the files change. Give
                each predicate its own key, and a new one whenever it would answer differently.
        """
        return Source(filtered(self.catalog, predicate, key))

    def scan(self, function: Callable[[dict[str, Any]], T]) -> list[T | SampleError]:
        """Calls a function on every sample, in parallel, and returns the results in order.

        Each shard is read once. A source of thousands of samples is scanned on workers.

        Args:
            function: It takes what `source[i]` gives. Its results must be picklable.

        Returns:
            A result for each sample, or its `SampleError` if it is bad.

        >>> max(source.scan(lambda sample: sample["image"].shape[2]))
        3
        """
        schema, classes = self.schema, len(self.classes or ())

        def result(row: pa.Table) -> T | SampleError:
            try:
                sample = Sample(row, Origin(self.name(row["index"][0].as_py()), schema, classes))
            except SampleError as error:
                return error
            return function(sample)

        def ask(block: pa.Table) -> pa.Table:
            results = (result(block.slice(row, 1)) for row in range(len(block)))
            return pa.table({"result": pa.array(map(pickle.dumps, results), pa.large_binary())})

        found = survey(self.catalog, "scanning", None, ask)["result"] if len(self) else ()
        return [pickle.loads(cell.as_buffer()) for cell in found]

    def __repr__(self) -> str:
        classes = "no classes" if self.classes is None else f"{len(self.classes)} classes"
        return f"<ingest.Source: {len(self)} samples, {classes}>"


def mix(sources: Sequence[Source], *, weights: Sequence[float]) -> Source:
    """Returns a source whose shuffled epochs draw from each of these by its weight.

    Its ids are the parts' ids laid end to end. Classes are joined by name.

    Args:
        sources: The parts.
        weights: A number for each part. Only their proportions matter.

    Raises:
        ConfigError: A part is empty, or the parts have different fields.

    >>> more = ingest.open("data/imagenet", split="val")
    >>> ingest.mix([source, more], weights=[1, 1])
    <ingest.Source: 153 samples, 8 classes>
    """
    if not isinstance(sources, Sequence) or not sources:
        raise ConfigError(f"mix takes a list of sources, not {sources!r:.80}")
    if not hasattr(weights, "__len__") or len(weights) != len(sources):
        raise ConfigError(f"weights must be {len(sources)} numbers, not {weights!r:.80}")
    exact = [Fraction(str(arguments.number("a weight", weight, 0))) for weight in weights]
    if not any(exact):
        raise ConfigError("at least one weight must be above zero")
    for number, source in enumerate(sources):
        if not len(arguments.instance("each source", source, Source, "ingest.open")):
            raise ConfigError(f"source {number} of the mix has no samples")
    return Source(Mix([s.catalog for s in sources], [weight / sum(exact) for weight in exact]))


def balance(source: Source) -> Source:
    """Returns the same samples, drawn equally often from each class that has any.

    Args:
        source: A source whose labels are classes.

    Raises:
        ConfigError: It has no classes.

    >>> skewed = source.select([0, 1, 2, 3, 4, 5, 6, 20])  # seven birds and a dog
    >>> with ingest.Loader(ingest.balance(skewed), recipe, batch_size=8) as loader:
    ...     print(np.bincount(next(iter(loader))["label"]))
    [4 4]
    """
    return Source(Balance(arguments.instance("source", source, Source, "ingest.open").catalog))
