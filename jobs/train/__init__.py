"""The parts of `ingest train`."""

import os

# The default from Ray 2.51 on. Ray reads it when `ray.train` is first imported.
os.environ.setdefault("RAY_TRAIN_V2_ENABLED", "1")
