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
    """Replace the encoded files in `image_column` ("image", else "bytes") by `image` arrays.

    A row's augmentation is fixed by `seed`, `epoch` and its integer or text in `id_column`.
    Without `epoch`, each run of the result, even a `take`, is the next epoch, starting at 0.
    With a source's sample ids there, the pixels are those that a `Loader` gives.

    >>> import ray
    >>> files = ray.data.read_binary_files(source.name(0), include_paths=True)
    >>> ingest.apply(files, recipe, id_column="path").take(1)[0]["image"].shape
    (3, 32, 32)
    """
    from ingest.runtime.datasets import decode_dataset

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
