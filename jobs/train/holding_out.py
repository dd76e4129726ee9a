"""Keeps the images that a model is scored on apart from those that it is trained on."""

import logging
from fractions import Fraction

import numpy as np

import ingest
from ingest.tools import class_occurrences, find_copies, label_values, stratified
from jobs.train import trained_on

TrainAndValidation = tuple[ingest.Source, ingest.Source | None]
_log = logging.getLogger("ingest")


def hold_out(
    source: ingest.Source, share: float, seed: int, seen: bytes = b""
) -> TrainAndValidation:
    """Splits this share of each class off, and returns the training and validation parts.

    Copies stay together, and no class leaves training. Images with the digests in `seen` stay in
    training.
    """
    if not share:
        return source, None
    original = _originals(source)
    distinct = np.unique(original)
    if (values := label_values(source)) is None:
        values = np.zeros(len(source))
    strata = np.unique(values[distinct], axis=0, return_inverse=True)[1].ravel()
    is_held = np.isin(original, distinct[_draw(strata, share, seed)])
    if is_held.any() and not (is_held := is_held & ~trained_on.among(seen, source)).any():
        raise ingest.ConfigError(
            "the initial weights were trained on all images that would be held out, so a score "
            "would mean nothing. Train both runs with one --val-share and --seed, add a "
            "validation split, or pass --val-share 0"
        )
    samples, classes = class_occurrences(source)
    for lacking in np.setdiff1d(classes, classes[~is_held[samples]]):
        if is_held[having := samples[classes == lacking]].all():
            is_held[original == original[having[0]]] = False
    if not is_held.any():
        _log.warning("there are too few distinct images to hold any out: not validating")
        return source, None
    _log.info("holding out %s images to validate on", f"{is_held.sum():,}")
    return _part(source, ~is_held), _part(source, is_held)


def separate(train: ingest.Source, validation: ingest.Source) -> TrainAndValidation:
    """Returns the two splits without shared images.

    Validation gives them up, unless nothing would be left of it. Then training does.
    """
    in_validation, in_training = _shared(train, validation)
    if not in_training.all():
        return train, unseen(validation, "validation", train)
    if in_validation.all():
        raise ingest.ConfigError(
            "the training and validation splits hold the same images, so a score would mean "
            "nothing. Open the training split's own folder, with --val-share 0.2"
        )
    _log.warning(
        "every validation image is in the training split too; %s copies are left out of training",
        f"{in_validation.sum():,}",
    )
    return _part(train, ~in_validation), validation


def unseen(source: ingest.Source, title: str, *seen: ingest.Source) -> ingest.Source | None:
    """Returns the samples of which no `seen` source has a copy, or None if there are none."""
    is_seen = np.logical_or.reduce([_shared(other, source)[1] for other in seen])
    return _without(source, is_seen, title, "they are copies of images in use")


def new_to(seen: bytes, source: ingest.Source, title: str) -> ingest.Source | None:
    """Returns the samples whose digests are not in `seen`, or None if there are none."""
    why = "the initial weights were trained on them"
    return _without(source, trained_on.among(seen, source), title, why)


def _without(
    source: ingest.Source, is_seen: np.ndarray, title: str, why: str
) -> ingest.Source | None:
    if is_seen.any():
        counts = f"{is_seen.sum():,} of {len(source):,}"
        _log.warning("%s %s images are not scored, since %s", counts, title, why)
    return None if is_seen.all() else _part(source, ~is_seen)


def as_begun(source: ingest.Source, share: float, seed: int) -> TrainAndValidation:
    """Returns the hold-out of a run that recorded no `inputs`.

    Only its validation can still be mended.
    """
    strata = np.zeros(len(source)) if (ids := source.labels) is None else ids
    is_held = np.isin(np.arange(len(source)), _draw(strata, share, seed))
    original = _originals(source)
    is_unseen = ~np.isin(original, original[~is_held])
    train = source.select(np.flatnonzero(~is_held))
    return train, _part(source, is_unseen) if is_unseen.any() else None


def _draw(strata: np.ndarray, share: float, seed: int) -> np.ndarray:
    exact = Fraction(share).limit_denominator(10**9)
    return stratified(strata, [1 - exact, exact], seed)[1]


def _originals(source: ingest.Source) -> np.ndarray:
    """Returns, for each sample, the first one with the same pixels."""
    original = np.arange(len(source))
    for copies in find_copies(source):
        original[[sample for _, sample in copies]] = copies[0][1]
    return original


def _shared(*pair: ingest.Source) -> list[np.ndarray]:
    """Returns, for each of two sources, which of its samples the other has too."""
    is_shared = [np.zeros(len(source), bool) for source in pair]
    for copies in find_copies(*pair):
        if len({side for side, _ in copies}) > 1:
            for side, sample in copies:
                is_shared[side][sample] = True
    return is_shared


def _part(source: ingest.Source, is_kept: np.ndarray) -> ingest.Source:
    return source if is_kept.all() else source.select(np.flatnonzero(is_kept))
