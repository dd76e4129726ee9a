"""The entry points for TensorFlow, which import it only when they are used."""

from typing import Any

from ingest import extras


def tensorflow_face() -> Any:
    extras.require("tensorflow", "giving batches to TensorFlow")
    from ingest.frameworks import tensorflow

    return tensorflow


def for_keras(batch: dict[str, Any]) -> tuple[Any, ...]:
    """Reshapes a batch as Keras takes it. Pass it as the `map` of `Loader.tensorflow`.

    Args:
        batch: A batch with `image`, `label` and `mask`.

    Returns:
        The images, the labels and the sample weights. Filler rows and ignored pixels get the weight
        0 and the class 0.

    >>> with ingest.Loader(source, recipe, batch_size=4) as loader:
    ...     images, labels, weights = next(iter(loader.tensorflow(map=ingest.for_keras)))
    >>> print(weights.numpy())
    [1. 1. 1. 1.]
    """
    shaped: tuple[Any, ...] = tensorflow_face().for_keras(batch)
    return shaped
