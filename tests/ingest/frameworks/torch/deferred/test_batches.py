"""Batches arrive as torch's own workers would send them, though their memory is used again."""

import os
import time
from itertools import islice

import psutil
import pytest
import torch
from PIL import Image
from torch.utils import data as D
from torchvision import transforms as V
from torchvision import tv_tensors

import ingest
from tests.support.loaders import assert_same

FLOATS = V.Compose([V.ToTensor(), V.Normalize(0.5, 0.3)])


class Made(D.Dataset):
    def __init__(self, make, length=48):
        self.make, self.length, self.kept = make, length, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(self, index)


def floats(index, side=96):
    return FLOATS(Image.new("RGB", (side, side), (index % 256, 7, 200)))


def assert_as_with_torch(dataset, size=4, **options):
    ours = list(ingest.DataLoader(dataset, size, num_workers=1, **options))
    assert_same(ours, list(D.DataLoader(dataset, size, num_workers=1, **options)))
    return ours


def segments_of(batches):
    """The shared memory in which each tensor lies, by its inode."""
    for tensor in batches:
        yield os.fstat(tensor.untyped_storage()._get_shared_fd()).st_ino


def erased(_, index):
    image = floats(index)
    image[:, :9] = index
    return image


def kept_and_changed(dataset, index):
    for earlier in dataset.kept.values() if index % 4 == 0 else ():
        earlier += 1
    return dataset.kept.setdefault(index % 12, floats(index))


@pytest.mark.parametrize(
    "make",
    [
        lambda _, i: {"views": [floats(i), floats(i + 1, 80), floats(i + 2)], "name": str(i)},
        lambda _, i: (image := floats(i), image, image * 2),
        lambda _, i: [floats(i + view) for view in range(1 + i % 3)][-1],
        lambda _, i: floats(i, 96 + i // 8),
        lambda _, i: floats(i).transpose(1, 2),
        lambda _, i: tv_tensors.Image(floats(i)),
        lambda _, i: (torch.full((200, 200), i).bfloat16(), torch.tensor(i > 3), torch.zeros(0)),
        erased,
        kept_and_changed,
    ],
)
def test_batches_that_the_script_keeps_are_torchs(make):
    assert_as_with_torch(Made(make, 46))


def test_a_collate_fn_may_change_the_batch_and_then_read_the_samples():
    def mixed(items):
        return D.default_collate(items).mul_(0.5).add_(torch.stack(items[::-1]))

    assert_as_with_torch(Made(lambda _, i: floats(i)), collate_fn=mixed)


def test_views_of_one_tensor_stay_so():
    def with_views(items):
        return [(whole := torch.stack(items), whole[:, 1:]), (few := torch.ones(3), few[1:])]

    for batch in assert_as_with_torch(Made(lambda _, i: floats(i), 8), collate_fn=with_views):
        assert all(not part.any() for whole, part in batch if whole.zero_() is whole)


def test_slices_of_the_datasets_own_tensor_do_not_copy_it_for_each_batch():
    table = torch.rand(12, 10_000)
    batches = assert_as_with_torch(Made(lambda _, i: table[i], 12), None)
    assert len({*segments_of(batches)}) <= 2


def test_memory_is_used_again_and_images_are_made_in_their_rows():
    def with_place(_, index):
        return (image := floats(index)), image.data_ptr()

    segments = set()
    for images, places in islice(
        ingest.DataLoader(Made(with_place, 120), 4, num_workers=1), 1, None
    ):
        segments |= {*segments_of([images])}
        assert places.diff().tolist() == [images[0].nbytes] * 3
    assert len(segments) <= 6


def test_a_batch_that_only_a_forked_process_keeps_is_not_overwritten():
    batches = iter(ingest.DataLoader(Made(lambda _, i: floats(i), 80), 4, num_workers=1))
    first, (wait, go) = next(batches), os.pipe()
    expected = first.numpy().tobytes()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(first.numpy().tobytes() != expected)
    del first
    assert sum(map(len, batches)) == 76
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0


def test_sharing_through_the_file_system_is_left_to_torch():
    def start(_):
        torch.multiprocessing.set_sharing_strategy("file_system")

    assert_as_with_torch(Made(lambda _, i: floats(i), 12), worker_init_fn=start)


@pytest.mark.slow
def test_idle_workers_give_their_memory_back():
    dataset = Made(lambda _, i: (floats(i), os.getpid()))
    with ingest.DataLoader(dataset, 4, num_workers=1, persistent_workers=True) as loader:
        [worker] = {psutil.Process(int(workers[0])) for _, workers in loader}

        def segments():
            return [one for one in worker.memory_maps() if "ingest-batch" in one.path]

        assert segments()
        time.sleep(3.5)
        assert not segments()
