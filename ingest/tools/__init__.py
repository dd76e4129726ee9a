"""What the `ingest` command is made of, for programs that do the same jobs from Python."""

from ingest.extras import require as require_extra
from ingest.medical.nifti import FORMS as NIFTI_AFFINES
from ingest.order.hashing import key as derive_seed
from ingest.sources.labels.annotations import BOX_FORMATS
from ingest.sources.open import open_without_videos
from ingest.sources.registry import format_names
from ingest.sources.split_names import match_split
from ingest.sources.stratify import stratified
from ingest.storage.locations import RedactedUri, is_uri
from ingest.terminal import printable, printable_lines
from ingest.tools.checker.contents import content_digest, find_copies, pixel_digests
from ingest.tools.checker.report import check
from ingest.tools.connection import connect, connect_for_tasks, connect_to_scan
from ingest.tools.every_image import open_every_image
from ingest.tools.feature_export import export_features
from ingest.tools.labels import class_occurrences, label_values
from ingest.tools.outputs import Output, read_file
from ingest.tools.own_recipes import import_recipe
from ingest.tools.packer import pack
from ingest.tools.preparer import prepare
from ingest.tools.preview.contact_sheet import contact_sheet
from ingest.tools.spot_check import probe

__all__ = [
    "BOX_FORMATS",
    "NIFTI_AFFINES",
    "Output",
    "RedactedUri",
    "check",
    "class_occurrences",
    "connect",
    "connect_for_tasks",
    "connect_to_scan",
    "contact_sheet",
    "content_digest",
    "derive_seed",
    "export_features",
    "find_copies",
    "format_names",
    "import_recipe",
    "is_uri",
    "label_values",
    "match_split",
    "open_every_image",
    "open_without_videos",
    "pack",
    "pixel_digests",
    "prepare",
    "printable",
    "printable_lines",
    "probe",
    "read_file",
    "require_extra",
    "stratified",
]
