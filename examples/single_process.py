"""One process, NumPy batches, and a stop and resume: python single_process.py CLASS_FOLDERS"""

import json
import sys

import ingest

source = ingest.open(sys.argv[1])
recipe = ingest.recipes.imagenet(size=32)

seen = []
with ingest.Loader(source, recipe, batch_size=8) as loader:
    for batch in loader:
        seen += batch["index"].tolist()
        if loader.step == 3:
            break
    saved = json.dumps(loader.state_dict())

with ingest.Loader(source, recipe, batch_size=8) as loader:
    loader.load_state_dict(json.loads(saved))
    for batch in loader:
        seen += batch["index"].tolist()

print(f"rank 0 saw {seen}")
