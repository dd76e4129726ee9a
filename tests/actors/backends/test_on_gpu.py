"""Whole loaders and users' scripts on a real GPU. Only the cases "with_ray" need Ray."""

import sys

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

import ingest
from actors import backends
from tests.support.helpers import render
from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
EVALUATION = ingest.recipes.imagenet(train=False, size=64)
ON_THE_CARD = ingest.Pool("torch", device="cuda", placement="trainer")


@pytest.fixture
def train(data):
    return ingest.open(data / "imagenet", split="train")


@pytest.fixture(params=["local", "with_ray"])
def runtime(request):
    request.getfixturevalue("local_workers" if request.param == "local" else "shared_ray")


def images_on_gpu(loader):
    batches = list(loader.torch("cuda"))
    assert all(value.is_cuda for batch in batches for value in batch.values())
    assert batches[0]["image"].is_contiguous(memory_format=torch.channels_last)
    return torch.cat([batch["image"] for batch in batches]).cpu().numpy()


def test_host_batches_reach_cuda_unchanged(runtime, train):
    with ingest.Loader(train, EVALUATION, batch_size=8, pool=ingest.Pool("cpu")) as loader:
        for _ in range(3):
            assert np.array_equal(images_on_gpu(loader), render(train, EVALUATION))


@pytest.mark.parametrize("backend", backends.installed())
@pytest.mark.parametrize(
    ("runtime", "placement"),
    [("local", "trainer"), ("with_ray", "trainer"), ("with_ray", "cluster")],
    indirect=["runtime"],
)
def test_a_loader_gives_the_pixels_of_its_cuda_back_end(runtime, train, backend, placement):
    pool = ingest.Pool(backend, device="cuda", placement=placement)
    expected = render(train, EVALUATION, on=(backend, "cuda:0"))
    with ingest.Loader(train, EVALUATION, batch_size=8, pool=pool) as loader:
        for _ in range(3):
            assert np.array_equal(images_on_gpu(loader), expected)
        assert np.array_equal(np.concatenate([batch["image"] for batch in loader]), expected)


@pytest.mark.parametrize("pool", [ingest.Pool("cpu"), ON_THE_CARD], ids=["sent", "decoded there"])
def test_batches_stay_right_while_the_trainers_cuda_stream_lags(runtime, train, pool):
    with ingest.Loader(train, EVALUATION, batch_size=41, pool=pool) as loader:
        sums = []
        for _ in range(20):
            torch.cuda._sleep(50_000_000)
            sums.append(torch.stack([batch["image"].sum() for batch in loader.torch("cuda")]))
    assert all(torch.equal(later, sums[0]) for later in sums)


@pytest.mark.parametrize("pool", [ingest.Pool("cpu"), ON_THE_CARD], ids=["sent", "decoded there"])
def test_a_cuda_graph_can_be_captured_while_a_loader_works_ahead(local_workers, train, pool):
    model, graphs = torch.nn.Conv2d(3, 4, 3).cuda().requires_grad_(False), []
    with ingest.Loader(train, EVALUATION, batch_size=41, pool=pool) as loader:
        for _ in range(5):
            for batch in loader.torch("cuda"):
                expected = model(batch["image"])
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    found = [model(batch["image"]) for _ in range(200)]
                graph.replay()
                graphs.append(torch.equal(found[-1], expected))
    assert graphs == [True] * 15


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("path", ["fast", "as written"])
def test_a_moved_script_gets_pinned_batches_after_cuda_has_started(
    local_workers, data, path, workers
):
    torch.zeros(1, device="cuda")
    steps = [transforms.Resize(72), transforms.CenterCrop(64), transforms.ToTensor()]
    labels = None if path == "fast" else float
    dataset = ImageFolder(data / "imagenet/val", transforms.Compose(steps), labels)
    options = {"batch_size": 16, "num_workers": workers, "pin_memory": True}
    with ingest.DataLoader(dataset, **options) as loader:
        assert loader.path == path
        found = [*loader]
    for ours, torchs in zip(found, torch.utils.data.DataLoader(dataset, **options), strict=True):
        assert all(tensor.is_pinned() for tensor in ours) and torch.equal(ours[1], torchs[1])
        assert (ours[0] - torchs[0]).abs().mean() <= (1 / 255 if path == "fast" else 0)


def test_the_torchrun_example_trains_with_nccl_on_cuda(local_workers, data):
    script = REPOSITORY / "examples/with_torchrun.py", data / "imagenet/val"
    launch = "-m", "torch.distributed.run", "--nproc-per-node", 1, "--master-addr", "127.0.0.1"
    done = run(sys.executable, *launch, *script, PYTHONPATH=":".join(sys.path))
    seen = done.stdout.partition("rank 0 saw [")[2].partition("]")[0].split(", ")
    assert len({*seen}) == len(seen) == 28
