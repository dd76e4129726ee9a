from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from benchmarks.peers import JITTER, MEAN, RATIO, SCALE, STD, Epoch


@pipeline_def
def training(folder: str, size: int, on_gpu: bool):  # type: ignore[no-untyped-def]
    files, labels = fn.readers.file(file_root=folder, random_shuffle=True, name="files")
    images = fn.decoders.image_random_crop(
        files,
        device="mixed" if on_gpu else "cpu",
        random_area=SCALE,
        random_aspect_ratio=RATIO,
        num_attempts=10,
    )
    images = fn.resize(images, size=(size, size), antialias=False)
    # One fused pass in a fixed order: less work than the recipe's three in random order.
    brightness, contrast, saturation = (
        fn.random.uniform(range=(1 - JITTER, 1 + JITTER)) for _ in range(3)
    )
    images = fn.color_twist(images, brightness=brightness, contrast=contrast, saturation=saturation)
    images = fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT,
        output_layout="CHW",
        mean=[255 * value for value in MEAN],
        std=[255 * value for value in STD],
        mirror=fn.random.coin_flip(),
    )
    return images, labels


def build(folder: str, size: int, batch_size: int, cores: int, on_gpu: bool = False) -> Epoch:
    pipeline = training(
        folder,
        size,
        on_gpu,
        batch_size=batch_size,
        num_threads=cores,
        device_id=0 if on_gpu else None,
    )
    batches = DALIGenericIterator(
        pipeline,
        ["image", "label"],
        reader_name="files",
        last_batch_policy=LastBatchPolicy.DROP,
        auto_reset=True,
    )
    return lambda: ((batch["image"], batch["label"]) for (batch,) in batches)
