"""Ray's object store is full, and so is the disk that it would spill to."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import run

PROGRAM = """
import json, os, sys
import numpy as np, ray, ingest
from ingest.runtime.ray import cluster

photos, full = sys.argv[1:]
cluster.connect(object_store_memory=80 << 20, object_spilling_directory=full)
source, recipe = ingest.open(photos), ingest.recipes.imagenet(size=224)
with open(f"{full}/filler", "wb") as file:
    file.write(bytes(1 << 20))
kept = [ray.put(np.zeros(18 << 20, np.uint8)) for _ in range(4)]
found = []
for os.environ["INGEST_EXECUTOR"] in "ray-data", "ray":
    try:
        with ingest.Loader(source, recipe, batch_size=100, max_errors=9) as loader:
            list(loader)
    except ingest.ClusterError as error:
        found.append(str(error))
del kept
with loader:
    print(json.dumps([found, len(list(loader)), len(loader.errors)]))
"""


@pytest.mark.slow
def test_it_is_an_error_that_says_so_and_passes_with_the_cause(photos, no_ray, tmp_path):
    mount = f'mount -t tmpfs -o size=1m none {tmp_path} && exec "$@"'
    on_a_small_disk = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*on_a_small_disk, "true"], check=False).returncode:
        pytest.skip("mounting a small disk needs root")
    done = run(*on_a_small_disk, sys.executable, "-c", PROGRAM, photos, tmp_path, timeout=140)
    (result,) = (line for line in done.stdout.splitlines() if line.startswith("[["))
    errors, steps, skipped = json.loads(result)
    assert len(errors) == 2 and all("disk that it spills to" in error for error in errors)
    assert (steps, skipped) == (1, 0)
