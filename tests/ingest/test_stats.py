import json
import time

import pytest
from fsspec.implementations.local import LocalFileSystem

import ingest
from ingest import transforms as T


class Distant(LocalFileSystem):
    def cat_file(self, *arguments, **options):
        time.sleep(0.3)
        return super().cat_file(*arguments, **options)


@pytest.mark.parametrize("slow", ["storage", "decoding", "trainer"])
def test_the_diagnosis_names_what_was_slowed(photos, local_workers, slow):
    source = ingest.open(photos, filesystem=Distant() if slow == "storage" else None)
    dawdle = T.Map(lambda sample, rng: time.sleep(0.02 * (slow == "decoding")) or sample)
    recipe = ingest.Recipe([T.Resize((8, 8)), dawdle])
    with ingest.Loader(source, recipe, batch_size=20, steps_per_epoch=30) as loader:
        assert loader.stats()["bottleneck"] is None
        for _ in loader:
            time.sleep(0.15 * (slow == "trainer"))
    stats = loader.stats()
    assert stats["bottleneck"] == slow and (stats["batches"], stats["samples"]) == (30, 600)
    assert [*stats][-1] == "diagnosis" and str(stats).endswith(stats["diagnosis"])
    assert slow in stats["diagnosis"] and json.loads(json.dumps(stats)) == stats
    # Lower bounds alone, which a busy machine cannot break.
    assert stats["decode_seconds"] >= 600 * 0.02 * (slow == "decoding")
    assert stats["wait_share"] > 0.9 or slow == "trainer"
