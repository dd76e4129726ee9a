"""Other libraries' transforms: translated into ours where we have the same, or else called."""

from ingest.transforms.foreign.translation import Translation, Untranslated, translate

__all__ = ["Translation", "Untranslated", "translate"]
