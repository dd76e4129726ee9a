"""What it takes to add a format, a kind of field, a transform or a kernel from outside."""

from actors.blocks import ARRAYS, Cell
from actors.blocks.failures import BadRecipe, BadSample
from actors.kinds import Attached, Image, Kind, Label, LabelMap, Media, Settings, Volume
from actors.kinds.schema import Schema
from actors.operations import Canvas, Crop, Flip, Follower, Geometry, Operation, PadBy, ResizeTo
from actors.operations.mappings import Mapping
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.readers.row_by_row import read_rows
from ingest.sources.registry import register_format
from ingest.sources.request import Request, version_of
from ingest.transforms.base import GeometryTransform, SampleTransform
from ingest.transforms.rng import Rng

__all__ = [
    "ARRAYS",
    "Attached",
    "BadRecipe",
    "BadSample",
    "Canvas",
    "Catalog",
    "Cell",
    "Crop",
    "Evidence",
    "Flip",
    "Follower",
    "Format",
    "Geometry",
    "GeometryTransform",
    "Image",
    "Kind",
    "Label",
    "LabelMap",
    "Location",
    "Mapping",
    "Media",
    "Operation",
    "PadBy",
    "Reading",
    "Request",
    "ResizeTo",
    "Rng",
    "SampleTransform",
    "Schema",
    "Settings",
    "Volume",
    "read_rows",
    "register_format",
    "version_of",
]
