import ingest
from benchmarks.peers import ERASING, MEAN, STD, Epoch
from ingest import transforms as T


def pair_of(batch: dict) -> tuple:
    return batch["image"], batch["label"]


def _into_torch(folder: str, recipe: ingest.Recipe, batch_size: int) -> Epoch:
    loader = ingest.Loader(ingest.open(folder), recipe, batch_size=batch_size)
    view = loader.torch("cpu", map=pair_of)
    return lambda: view


def _into_tensorflow(folder: str, recipe: ingest.Recipe, batch_size: int) -> Epoch:
    loader = ingest.Loader(ingest.open(folder), recipe, batch_size=batch_size)
    dataset = loader.tensorflow(map=pair_of)
    return lambda: dataset


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    return _into_torch(folder, ingest.recipes.imagenet(size=size), batch_size)


def tensorflow(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    recipe = ingest.recipes.imagenet(size=size, layout="channels_last")
    return _into_tensorflow(folder, recipe, batch_size)


def simclr(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    return _into_tensorflow(folder, ingest.recipes.simclr(size=size), batch_size)


def randaugment_recipe(size: int) -> ingest.Recipe:
    """timm's `rand-m9-n2`: two operations at 0.9 of the range, each applied half of the time."""
    operation = T.RandomApply([T.RandAugment(1, magnitude=27, interpolation="bilinear")], p=0.5)
    steps = [T.RandomResizedCrop(size), T.RandomHorizontalFlip(), operation, operation]
    return ingest.Recipe([*steps, T.Normalize(MEAN, STD), T.RandomErasing(ERASING), T.MixUp()])


def randaugment(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    return _into_torch(folder, randaugment_recipe(size), batch_size)
