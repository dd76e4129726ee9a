"""On two processes, each trainer sees with our loader the samples that it sees with torch's."""

import json

import pytest
import torch

import ingest
from tests.ingest.frameworks.torch.dataloader import trainers
from tests.support.loaders import numbers, rows
from tests.support.processes import BIN, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def ids(batches):
    return [[int(row[0]) for row in batch] for batch in batches]


def checked_runs(folder):
    """Each rank's runs by name, which all have the samples of torch's loader."""
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for runs in ranks:
        for name, batches in runs.items():
            assert ids(batches) == ids(runs["torch"]), name
    seen = {i for runs in ranks for batch in ids(runs["ours"]) for i in batch}
    assert seen == {*range(trainers.SIZE)} and ids(ranks[0]["ours"]) != ids(ranks[1]["ours"])
    return ranks


def train(library, folder, **environment):
    launcher = BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    run(*launcher, trainers.__file__, library, folder, timeout=580, **environment)
    return checked_runs(folder)


@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_a_resumed_run_has_the_same_augmentations(no_ray, tmp_path, library):
    for runs in train(library, tmp_path):
        for stop in trainers.STOPS:
            assert runs[f"resumed at {stop}"] == runs["ours"]


def test_hugging_faces_trainer_resumes_on_the_same_samples(no_ray, tmp_path):
    for runs in train("transformers", tmp_path):
        assert runs[f"resumed at {trainers.STEPS}"] == runs["ours"]


@pytest.mark.parametrize("library", ["fabric", "timm"])
def test_a_library_that_builds_the_loader(no_ray, photos, tmp_path, library):
    train(library, tmp_path, PHOTOS=str(photos))


def test_ray_train(shared_ray, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        lambda: trainers.main("ray_train", tmp_path),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path)),
    ).fit()
    checked_runs(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("loader_options", "options"),
    [
        ({}, {}),
        ({"num_workers": 1, "persistent_workers": True}, {}),
        ({}, {"limit_train_batches": 3}),
        ({"seed": 1}, {"reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=str,
)
def test_lightnings_default_checkpoint_in_one_process(tmp_path, loader_options, options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, size):
            super().__init__()
            self.size, self.weight, self.seen = size, torch.nn.Parameter(torch.ones(1)), []

        def train_dataloader(self):
            return ingest.DataLoader(numbers(self.size), 4, True, **loader_options)

        def training_step(self, batch):
            self.seen += rows([batch])
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(epochs, checkpoint=None, size=20):
        torch.manual_seed(7 if checkpoint else 0)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path, **quiet, **options
        )
        trainer.fit(module := Module(size), ckpt_path=checkpoint)
        return module.seen, trainer.checkpoint_callback.best_model_path

    (whole, _), (before, checkpoint) = fit(4), fit(2)
    assert before + fit(4, checkpoint)[0] == whole
    assert len({tuple(draws) for _, draws in whole}) == len(whole)
    assert len(fit(3, checkpoint, size=8)[0]) == 8
