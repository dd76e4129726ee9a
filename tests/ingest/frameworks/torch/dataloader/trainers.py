"""Trains with one library in several ways, and writes what each rank saw.

torchrun --nproc-per-node 2 trainers.py LIBRARY FOLDER
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.utils import data

import ingest

SIZE, BATCH, EPOCHS = 22, 2, 3
STEPS = 6
"""Of an epoch on two ranks."""
STOPS = 2, STEPS, STEPS + 3, 2 * STEPS
TORCHS = data.DataLoader


class Numbers(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, i):
        return {"x": torch.tensor([i, torch.rand(()), np.random.rand()], dtype=torch.float32)}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.seen = []

    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": super().forward(x).mean()}


def stopped_and_resumed(train, folder):
    """`train` takes a folder, a last step or None, and whether to resume from that folder."""
    return {
        f"resumed at {stop}": train(folder / str(stop), stop, False)
        + train(folder / str(stop), None, True)
        for stop in STOPS
    }


def with_lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.kind, self.model = kind, Model()

        def train_dataloader(self):
            return self.kind(Numbers(), BATCH, shuffle=True, num_workers=1)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    def train(kind, folder, stop=None, resumes=False, is_passed=False):
        lightning.seed_everything(1)
        epochs, stop = (1, None) if stop == STEPS else (EPOCHS, stop)  # its default checkpoint
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            max_steps=stop or -1,
            callbacks=ModelCheckpoint(folder, "last", every_n_train_steps=stop),
            logger=False,
            enable_progress_bar=False,
        )
        module = Module(kind)
        loader = module.train_dataloader() if is_passed else None
        trainer.fit(module, loader, ckpt_path=folder / "last.ckpt" if resumes else None)
        return module.model.seen

    return {
        "torch": train(TORCHS, folder / "torch"),
        "ours": train(ingest.DataLoader, folder / "ours"),
        "passed to fit": train(ingest.DataLoader, folder / "passed", is_passed=True),
        **stopped_and_resumed(partial(train, ingest.DataLoader), folder),
    }


def with_fabric(folder):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()

    def train(kind):
        fabric.seed_everything(1)
        loader = fabric.setup_dataloaders(kind(Numbers(), BATCH, shuffle=True, num_workers=1))
        model = fabric.setup(network := Model())
        for _ in range(EPOCHS):
            for batch in loader:
                fabric.backward(model(**batch)["loss"])
        return network.seen

    return {"torch": train(TORCHS), "ours": train(ingest.DataLoader)}


def handed_to_accelerate():
    return patch("accelerate.data_loader.DataLoader", ingest.DataLoader)


def with_accelerate(folder):
    from accelerate import Accelerator

    def train(kind, folder, stop=None, resumes=False):
        torch.manual_seed(1)
        accelerator, network = Accelerator(cpu=True), Model()
        loader = kind(Numbers(), BATCH, shuffle=True, num_workers=1)
        model, loader = accelerator.prepare(network, loader)
        if stop or resumes:
            accelerator.register_for_checkpointing(loader)
        if resumes:
            accelerator.load_state(folder)
        for epoch in range(loader.epoch if resumes else 0, EPOCHS):
            loader.set_epoch(epoch)
            for batch in loader:
                accelerator.backward(model(**batch)["loss"])
                if len(network.seen) == stop:
                    accelerator.save_state(folder)
                    accelerator.wait_for_everyone()
                    return network.seen
        return network.seen

    runs = {"torch": train(TORCHS, folder), "one line": train(ingest.DataLoader, folder)}
    with handed_to_accelerate():
        runs["ours"] = train(ingest.DataLoader, folder)
        return runs | stopped_and_resumed(partial(train, ingest.DataLoader), folder)


def with_transformers(folder):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    def train(folder, stop=None, resumes=False):
        class Stop(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == stop:
                    control.should_save = control.should_training_stop = True

        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=EPOCHS,
            dataloader_num_workers=1,
            save_strategy="no",
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
        )
        trainer = Trainer(model := Model(), arguments, train_dataset=Numbers(), callbacks=[Stop()])
        trainer.train(resume_from_checkpoint=resumes)
        trainer.accelerator.wait_for_everyone()
        kinds.add(type(trainer.get_train_dataloader().base_dataloader))
        return model.seen

    kinds = set()
    runs = {"torch": train(folder)}
    with handed_to_accelerate():
        runs |= {"ours": train(folder), **stopped_and_resumed(train, folder)}
    assert kinds == {TORCHS, ingest.DataLoader}
    return runs


def with_timm(folder):
    from timm.data import create_loader
    from torchvision.datasets import ImageFolder

    def train(kind, **options):
        torch.manual_seed(1)
        dataset = ImageFolder(os.environ["PHOTOS"])
        dataset.samples[:] = [(path, i) for i, (path, _) in enumerate(dataset.samples[:SIZE])]
        options |= {"is_training": True, "distributed": True, "device": torch.device("cpu")}
        with patch("torch.utils.data.DataLoader", kind):
            loader = create_loader(dataset, (3, 8, 8), BATCH, num_workers=1, **options)
        model = torch.nn.parallel.DistributedDataParallel(network := Model())
        for epoch in range(EPOCHS):
            loader.sampler.set_epoch(epoch)
            for images, ids in loader:
                x = torch.stack([ids, images.mean((1, 2, 3)), images.std((1, 2, 3))], 1)
                model(x)["loss"].backward()
        inner = getattr(loader, "loader", loader)
        assert type(inner) is kind
        assert kind is TORCHS or inner.path == "fast"
        return network.seen

    torch.distributed.init_process_group("gloo")
    return {
        "torch": train(TORCHS),
        "ours": train(ingest.DataLoader),
        "without its prefetcher": train(ingest.DataLoader, use_prefetcher=False),
    }


def with_ray_train(folder):
    from ray.train.torch import prepare_data_loader, prepare_model

    def train(kind, has_sampler):
        torch.manual_seed(1)
        dataset = Numbers()
        order = {"sampler": data.DistributedSampler(dataset)} if has_sampler else {"shuffle": True}
        loader = prepare_data_loader(kind(dataset, BATCH, num_workers=1, **order))
        assert type(loader._dataloader) is (kind if has_sampler else TORCHS)
        model = prepare_model(network := Model())
        for epoch in range(EPOCHS):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                model(**batch)["loss"].backward()
        return network.seen

    return {
        "torch": train(TORCHS, False),
        "one line": train(ingest.DataLoader, False),
        "ours": train(ingest.DataLoader, True),
    }


def main(library, folder):
    runs = globals()[f"with_{library}"](Path(folder))
    Path(folder, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
