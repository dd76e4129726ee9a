import ingest
from benchmarks.peers import Epoch


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    recipe = ingest.recipes.imagenet(size=size)
    loader = ingest.Loader(ingest.open(folder), recipe, batch_size=batch_size)
    view = loader.torch("cpu", map=lambda batch: (batch["image"], batch["label"]))
    return lambda: view
