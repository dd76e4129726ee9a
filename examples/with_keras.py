"""Keras 3 in one process: python with_keras.py CLASS_FOLDERS"""

import sys

import keras

import ingest

source = ingest.open(sys.argv[1])
model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(len(source.classes))])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# Weighted metrics leave filler rows out.
model.compile("adam", loss, weighted_metrics=["accuracy"])


def loader(train: bool) -> ingest.Loader:
    recipe = ingest.recipes.imagenet(train=train, size=32, layout="channels_last")
    return ingest.Loader(source, recipe, batch_size=8)


with loader(train=True) as training, loader(train=False) as validation:
    batches = validation.tensorflow(map=ingest.for_keras)
    model.fit(training.tensorflow(map=ingest.for_keras), validation_data=batches, epochs=3)
    print(f"predicted {len(model.predict(batches))} after {training.epoch} epochs")
