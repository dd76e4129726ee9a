"""Finds the splits to train, validate and test on."""

import argparse
import logging
from typing import Any, NamedTuple

import ingest
from ingest.extend import Volume
from ingest.tools import connect_to_scan, content_digest, match_split
from jobs.flags.data import has_split, main_split, open_data
from jobs.flags.values import fraction
from jobs.train import holding_out, labels, trained_on

_HELD_OUT = 0.2
_log = logging.getLogger("ingest")


class Data(NamedTuple):
    train: ingest.Source
    validation: ingest.Source | None
    test: ingest.Source | None
    targets: labels.Targets
    digests: dict[str, Any]
    """These digests change with the content of the training and validation sets."""
    seen: bytes
    """The digests of the images that the initial weights were trained on."""
    keeps_its_samples: bool = False


def add_val_share_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val-share",
        type=fraction,
        metavar="SHARE",
        help="the share of each class to hold out, if the data has no validation split "
        f"(default: {_HELD_OUT} with timm/NAME, else 0)",
    )


def val_share(options: argparse.Namespace, *, is_pretrained: bool) -> float:
    if options.val_share is not None:
        return float(options.val_share)
    return _HELD_OUT if is_pretrained else 0


def trained_part(
    options: argparse.Namespace, whole: ingest.Source, *, is_pretrained: bool
) -> ingest.Source:
    """Returns what is left of the main split when train has held its share out."""
    share = val_share(options, is_pretrained=is_pretrained)
    if not share or (main_split(options) and has_split(options, "val")):
        return whole
    return holding_out.hold_out(whole, share, options.seed)[0]


def fitting_batch(usual: int, train: ingest.Source, trainers: int) -> int:
    """Lowers fine-tuning's usual batch size where there are too few images for one step."""
    return min(usual, len(train) // trainers) or 1


def open_splits(
    options: argparse.Namespace, held_out: float, earlier: dict[str, Any] | None = None
) -> Data:
    """Opens the splits of a run, and keeps them apart.

    `held_out` is the share to validate on where the data has no split for that. `earlier` is the
    record of the run that the output folder holds.
    """
    split = main_split(options)
    whole = _open_training(options, split)
    seen = trained_on.inherited(options)
    if options.mode == "pretrain":
        train = holding_out.hold_out(whole, held_out, options.seed)[0]
        own = {"training_set": _digest(whole, train)}
        return Data(train, None, None, labels.Targets([]), own, seen)
    given = _open_validation(options, split, whole)
    test = _open_test(options, split, whole)
    splits = [*filter(None, (whole, given, test))]
    if options.recipe == "nnunet":
        targets = labels.Targets(whole.classes or [])
    elif options.recipe == "ade20k":
        targets = labels.for_segmenter(options, splits)
    else:
        targets = labels.for_classifier(options, splits)
    begun = _as_begun(whole, given, held_out, options.seed, earlier or {})
    if begun:
        train, validation = begun
    elif given:
        train, validation = holding_out.separate(whole, given)
        validation = validation and holding_out.new_to(seen, validation, "validation")
    else:
        train, validation = holding_out.hold_out(whole, held_out, options.seed, seen)
    if not (given or held_out):
        _log.warning(
            "%s has no labelled split to validate on, so the last epoch counts as the best. "
            "--val-share 0.2 holds some images out",
            options.data,
        )
    digests = {
        "training_set": _digest(whole, train),
        "validation_set": validation and _digest(given or whole, validation),
    }
    test = test and holding_out.unseen(test, "test", *filter(None, (whole, given)))
    test = test and holding_out.new_to(seen, test, "test")
    return Data(train, validation, test, targets, digests, seen, bool(begun))


def _as_begun(
    whole: ingest.Source,
    given: ingest.Source | None,
    held_out: float,
    seed: int,
    earlier: dict[str, Any],
) -> holding_out.TrainAndValidation | None:
    """Returns the samples of a run that began before copies were kept apart, or None."""
    if not (earlier.get("keeps_its_samples") and "loader" in earlier):
        return None
    if earlier["loader"]["source"] == whole.fingerprint:
        return whole, given and holding_out.unseen(given, "validation", whole)
    pair = holding_out.as_begun(whole, held_out, seed)
    return pair if earlier["loader"]["source"] == pair[0].fingerprint else None


def _digest(opened: ingest.Source, part: ingest.Source) -> str:
    return f"{content_digest(opened)}-{part.fingerprint}"


def _open_training(options: argparse.Namespace, split: str | None) -> ingest.Source:
    train = open_data(options, split)
    schema = train.schema
    if (are_volumes := isinstance(schema.lead, Volume)) != (options.recipe == "nnunet"):
        raise ingest.ConfigError(
            f"{options.data} holds volumes; train on them with --recipe nnunet"
            if are_volumes
            else f"--recipe nnunet needs the output of `ingest prepare`, not {options.data}"
        )
    if not len(train):
        raise ingest.SourceError(f"{options.data} has no samples to train on")
    connect_to_scan(options.data, train)
    if are_volumes:
        if "label" not in schema or not train.classes:
            raise ingest.SourceError(f"{options.data} has no labels; prepare it with --mode train")
        return train
    if options.mode == "pretrain":
        return train if train.classes else open_data(options, split, label=False)
    if (segments := options.recipe == "ade20k") != schema.has_label_maps:
        raise ingest.ConfigError(
            f"{options.data} has no label maps, which --recipe ade20k needs"
            if segments
            else f"{options.data} has label maps; train on them with --recipe ade20k"
        )
    if segments or train.classes:
        return train
    return open_data(options, split, classes=labels.numbered_classes(options, train))


def _open_validation(
    options: argparse.Namespace, split: str | None, train: ingest.Source
) -> ingest.Source | None:
    are_volumes = options.recipe == "nnunet"
    has_own = (split and has_split(options, "val")) or are_volumes
    if not options.val_split and (not has_own or match_split("val", [split or ""])):
        return None
    if are_volumes:
        return open_data(options, options.val_split or "val")
    validation = open_data(options, options.val_split or "val", classes=train.classes)
    if _is_labelled(validation):
        return validation
    if options.val_split:
        raise ingest.ConfigError(f"--val-split {options.val_split} has no labels to validate on")
    _log.warning("the validation split has no labels, so it cannot validate")
    return None


def _open_test(
    options: argparse.Namespace, split: str | None, train: ingest.Source
) -> ingest.Source | None:
    """Opens the test split, or returns None if it lacks labels or files, as many published do."""
    if not split or options.recipe == "nnunet" or not has_split(options, "test"):
        return None
    if match_split("test", [split, options.val_split or ""]):
        return None
    try:
        test = open_data(options, "test", classes=train.classes)
        if _is_labelled(test):
            return test
        _log.info("the test split has no labels, so it will not be scored")
    except (ingest.SourceError, ingest.ConfigError) as error:
        _log.warning("the test split will not be scored: %s", error)
    return None


def _is_labelled(source: ingest.Source) -> bool:
    return bool(len(source) and labels.present_in(source))
