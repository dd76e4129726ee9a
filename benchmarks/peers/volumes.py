"""nnU-Net's training patches from MONAI."""

from pathlib import Path

from benchmarks.peers import Epoch

PATCH, RARELY = (128, 128, 128), 0.15


def files(folder: Path, kind: str) -> list[str]:
    return sorted(map(str, folder.glob(f"*_{kind}.npy")))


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
