"""MultiWorkerMirroredStrategy, with TF_CONFIG set on each worker:

    python with_tensorflow_workers.py CLASS_FOLDERS

Under Ray Train, pass `train` to a `TensorflowTrainer`, which sets TF_CONFIG.
"""

import sys

import keras
import tensorflow as tf

import ingest


def train(config: dict) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    source = ingest.open(config["data"])
    with strategy.scope():
        layers = [keras.layers.Flatten(), keras.layers.Dense(len(source.classes))]
        model = keras.Sequential([keras.Input((32, 32, 3)), *layers])
        optimizer = keras.optimizers.SGD(0.01)

    def step(batch: dict) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(batch["image"], training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
            loss = tf.nn.compute_average_loss(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return batch["index"]

    # Keras 3's `fit` fails under this strategy, so the loop is written out.
    run = tf.function(lambda batch: strategy.run(step, (batch,)))
    recipe = ingest.recipes.imagenet(size=32, layout="channels_last")
    seen = []
    with ingest.Loader(source, recipe, batch_size=4) as loader:
        batches = loader.distribute(strategy)
        for _ in range(2):
            for batch in batches:
                seen += strategy.experimental_local_results(run(batch))[0].numpy().tolist()
    print(f"rank {strategy.cluster_resolver.task_id} saw {seen}")


if __name__ == "__main__":
    train({"data": sys.argv[1]})
