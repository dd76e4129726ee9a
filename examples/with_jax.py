"""JAX on the NumPy iterator: python with_jax.py CLASS_FOLDERS"""

import sys

import jax
import jax.numpy as jnp

import ingest


def loss_of(weights: jax.Array, batch: dict) -> jax.Array:
    logits = batch["image"].mean((1, 2)) @ weights
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["label"], len(logits.T))).sum(1)
    return (losses * batch["mask"]).mean()


@jax.jit
def step(weights: jax.Array, batch: dict) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(weights, batch)
    return weights - 0.1 * gradient, loss


source = ingest.open(sys.argv[1])
recipe = ingest.recipes.imagenet(size=32, layout="channels_last")
place = {"rank": jax.process_index(), "world_size": jax.process_count()}
weights = jnp.zeros((3, len(source.classes)))
with ingest.Loader(source, recipe, batch_size=20, **place) as loader:
    for epoch in range(3):
        for batch in loader:
            weights, loss = step(weights, batch)
        print(f"epoch {epoch}: loss {loss:.3f}")
