"""Ranks that you number yourself, here both in one process: python explicit_ranks.py CLASS_FOLDERS

Use this for a launcher of your own, or where several processes share one data-parallel rank.
"""

import sys

import ingest

source = ingest.open(sys.argv[1])
recipe = ingest.recipes.imagenet(size=32)

for rank in range(2):
    with ingest.Loader(source, recipe, batch_size=4, rank=rank, world_size=2) as loader:
        seen = [sample for batch in loader for sample in batch["index"].tolist()]
    print(f"rank {rank} saw {seen}")
