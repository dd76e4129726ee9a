"""nnU-Net's training patches from DALI's CPU operators, and from MONAI."""

from pathlib import Path
from typing import Any

from benchmarks.peers import Epoch

PATCH, RARELY = (128, 128, 128), 0.15


def files(folder: Path, kind: str) -> list[str]:
    return sorted(map(str, folder.glob(f"*_{kind}.npy")))


def with_dali(folder: Path, batch_size: int, cores: int) -> Epoch:
    """Like ours, it reads only the patch, and computes only the steps that are drawn."""
    from nvidia.dali import fn, pipeline_def, types

    def rarely() -> Any:
        return fn.random.coin_flip(probability=RARELY, dtype=types.BOOL)

    def read(kind: str, **region: Any) -> Any:
        volumes = fn.readers.numpy(files=files(folder, kind), shuffle_after_epoch=True, **region)
        return fn.reshape(volumes, layout="DHWC")

    def zoomed(volume: Any, side: Any, how: Any) -> Any:
        middle = fn.crop(volume, crop_d=side, crop_h=side, crop_w=side)
        return fn.resize(middle, size=PATCH, interp_type=how)

    @pipeline_def(
        batch_size=batch_size, num_threads=cores, device_id=None, enable_conditionals=True
    )
    def patches() -> Any:
        label = read("y")
        start, end = fn.segmentation.random_object_bbox(
            label, format="start_end", foreground_prob=0.33, k_largest=2, cache_objects=True
        )
        anchor = fn.roi_random_crop(label, roi_start=start, roi_end=end, crop_shape=[*PATCH, 1])
        corner, axes = fn.cast(anchor[:3], dtype=types.INT32), [0, 1, 2]
        image = read("x", roi_start=corner, roi_shape=PATCH, roi_axes=axes)
        label = fn.slice(label, start=corner, shape=PATCH, axes=axes)
        if rarely():
            side = PATCH[0] * fn.random.uniform(range=(0.7, 1.0))
            image = zoomed(image, side, types.INTERP_CUBIC)
            label = zoomed(label, side, types.INTERP_NN)
        flips = {axis: fn.random.coin_flip() for axis in ("horizontal", "vertical", "depthwise")}
        image, label = fn.flip(image, **flips), fn.flip(label, **flips)
        if rarely():
            image = fn.noise.gaussian(image, stddev=fn.random.uniform(range=(0, 0.3)))
        if rarely():
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=(0.5, 1.5)))
        if rarely():
            image = image * fn.random.uniform(range=(0.7, 1.3))
        if rarely():
            image = 0.5 + fn.random.uniform(range=(0.65, 1.5)) * (image - 0.5)
        return image, label

    pipeline, steps = patches(), len(files(folder, "x")) // batch_size
    return lambda: (pipeline.run() for _ in range(steps))


def with_monai(folder: Path, batch_size: int, cores: int) -> Epoch:
    from monai import data
    from monai import transforms as T

    both = ["image", "label"]
    steps = [
        T.LoadImaged(both, dtype=None),
        T.EnsureChannelFirstd(both, channel_dim=-1),
        T.EnsureTyped(both, track_meta=False),
        T.FgBgToIndicesd("label"),
        T.RandCropByPosNegLabeld(
            both,
            "label",
            PATCH,
            1,
            2,
            fg_indices_key="label_fg_indices",
            bg_indices_key="label_bg_indices",
        ),
        T.SelectItemsd(both),
        T.RandZoomd(both, RARELY, 1, 1 / 0.7, mode=("trilinear", "nearest")),
        *(T.RandFlipd(both, 0.5, axis) for axis in range(3)),
        T.RandGaussianNoised("image", RARELY, std=0.3),
        T.RandGaussianSmoothd("image", *[(0.5, 1.5)] * 3, prob=RARELY),
        T.RandScaleIntensityd("image", 0.3, RARELY),
    ]
    cases = [
        dict(zip(both, pair, strict=True))
        for pair in zip(*(files(folder, k) for k in "xy"), strict=True)
    ]
    dataset = data.PersistentDataset(cases, T.Compose(steps), folder / "cache")
    loader = data.DataLoader(
        dataset, batch_size=batch_size, shuffle=True, num_workers=cores, persistent_workers=True
    )
    return lambda: ((b["image"], b["label"]) for b in loader)
