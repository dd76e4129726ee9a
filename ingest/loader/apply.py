"""A recipe as a stage of the user's own Ray dataset."""

from typing import TYPE_CHECKING

from ingest import arguments
from ingest.pool import Pool
from ingest.recipes import Recipe

if TYPE_CHECKING:
    import ray.data


def apply(
    dataset: "ray.data.Dataset",
    recipe: Recipe,
    *,
    id_column: str,
    seed: int = 0,
    pool: Pool | None = None,
    epoch: int | None = None,
    image_column: str | None = None,
) -> "ray.data.Dataset":
    """Decodes and augments the files in a Ray dataset, and returns it with `image` arrays.

    Args:
        dataset: Its rows hold encoded files.
        recipe: What happens to each image.
        id_column: Its integer or text fixes a row's augmentation, with `seed` and `epoch`. With a
            source's sample ids there, the pixels are those that a `Loader` gives.
        seed: It fixes the augmentations.
        pool: Where images are decoded.
        epoch: Without it, each run of the result, even a `take`, is the next epoch, from 0 on.
        image_column: The column of files. The default is "image", or else "bytes".

    Raises:
        SampleError: While the result runs, an image is bad.

    >>> import ray
    >>> files = ray.data.read_binary_files(source.name(0), include_paths=True)
    >>> ingest.apply(files, recipe, id_column="path").take(1)[0]["image"].shape
    (3, 32, 32)
    """
    from ingest.loader.ray_datasets import decode_dataset

    arguments.instance("recipe", recipe, Recipe, "ingest.recipes or Recipe")
    return decode_dataset(
        dataset,
        recipe,
        arguments.instance("pool", Pool() if pool is None else pool, Pool, "Pool"),
        id_column=id_column,
        image_column=image_column,
        seed=arguments.integer("seed", seed),
        epoch=None if epoch is None else arguments.integer("epoch", epoch, least=0),
    )
