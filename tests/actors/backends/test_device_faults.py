"""The batch back ends with bad files, little memory, unknown operations and crashes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ingest
from actors import backends, blocks
from actors import operations as op
from actors.backends import cpu, startup
from actors.backends.plans import fusion
from actors.backends.torch import memory
from actors.backends.torch.device import Device
from actors.backends.torch.kernels import KERNELS
from actors.blocks.failures import BackendBroken
from tests.support.chains import (
    FOR_IMAGES,
    are_equal,
    arrays_of,
    block_of,
    drawing,
    encoded,
    made,
    plan_of,
    rows_of,
    small_files,
    worker_of,
)
from tests.support.helpers import SMALL


@pytest.fixture
def files(data):
    return small_files(data)


def training(key, canvas):
    yield from drawing([FOR_IMAGES[op.Crop]])(key, canvas)
    yield op.ResizeTo(32, 32, "bilinear", antialias=False)
    yield from drawing([FOR_IMAGES[op.Contrast], FOR_IMAGES[op.Hue]], 2)(key, canvas)


def test_a_bad_file_costs_one_image(files, on, monkeypatch):
    good, bad = files[0:16:2], bytearray(files[0])
    # A sound outline, but a scan that names tables that do not exist: only a decoder notices.
    bad[bad.rindex(b"\xff\xda") + 6] = 0xEE
    expected, built = made(good, training, on), []
    if on[0] == "dali":
        from actors.backends.dali import graphs

        build = graphs.build
        monkeypatch.setattr(graphs, "build", lambda *given: built.append(1) or build(*given))
    block = block_of([*good[:3], bytes(bad), *good[3:], good[0][:500]], [0, 1, 2, 9, *range(3, 9)])
    decoded = worker_of(block, training, on)(block)
    failures = decoded[blocks.FAILURE].to_pylist()
    assert {row: f["kind"] for row, f in enumerate(failures) if f} == {3: "sample", 9: "sample"}
    assert np.array_equal([one for one in arrays_of(decoded) if one is not None], expected)
    assert len(built) <= 1


@pytest.mark.parametrize("name", backends.installed(on_gpu=True))
def test_a_file_that_fails_the_hardwares_batch_changes_no_neighbour(files, name, monkeypatch):
    """The CPU's decoder plays the hardware, which fails every batch with an image of one size."""
    plan = plan_of(files[::2], lambda *_: [])
    backend = backends.create(name, "cpu")
    expected, bad = rows_of(backend, plan), np.flatnonzero((plan.sides == plan.sides[5]).all(1))
    decoder, others = backend.decoder, []
    if name == "torch":
        (real,) = decoder.natives

        def hardware(streams, **options):
            is_failed = any([one.height, one.width] == [*plan.sides[5]] for one in streams)
            return [None] * len(streams) if is_failed else real.decode(streams, **options)

        def other(streams, **options):
            others.extend(streams)
            return real.decode(streams, **options)

        decoder.natives = [SimpleNamespace(decode=hardware), SimpleNamespace(decode=other)]
    else:
        run, grey = decoder._run, np.frombuffer(encoded(np.zeros((64, 64), np.uint8)), np.uint8)

        def falling_back(files, regions):
            is_failed = (regions[:, 2:] == plan.sides[5]).all(1).any()
            return run([*files[:-1], grey] if is_failed else files, regions)

        monkeypatch.setattr(decoder, "_run", falling_back)
    assert backend.run(plan).refused + len(others) == len(bad) < 6
    assert are_equal(rows_of(backend, plan), expected)


def test_whole_images_give_the_pixels_of_regions(files, on):
    plan = plan_of(files, training)
    whole, parts = (rows_of(backends.create(*on, regions=r), plan) for r in (False, True))
    assert max(np.abs(whole[row] - parts[row].astype(float)).mean() for row in range(24)) < 1
    assert on[1] != "cpu" or are_equal(whole, parts)


def test_a_block_is_split_to_fit_its_bytes(files, on):
    plan, backend = plan_of(files, training), backends.create(*on)
    expected, backend.most_bytes = rows_of(backend, plan), 1 << 20
    assert len([*memory.parts(plan, np.arange(24), backend.most_bytes)]) > 3
    assert are_equal(rows_of(backend, plan), expected)


@pytest.mark.parametrize("kind", FOR_IMAGES, ids=lambda kind: kind.__name__)
def test_no_kernel_holds_more_than_the_bound_reckons(files, kind):
    from torch.profiler import profile

    plan, backend = plan_of(files, drawing([FOR_IMAGES[kind]])), backends.create("torch", "cpu")
    backend.most_bytes = 4 << 20
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        backend.run(plan)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"])
    assert 0 < held.max() < backend.most_bytes


def test_running_out_of_memory_splits_the_block_and_blames_no_file(files, on):
    plan, backend = plan_of(files, training), backends.create(*on)
    expected, hsv, room = rows_of(backend, plan), backend.kernels[fusion.Hsv], 2

    def cramped(operations, stack):
        if len(stack.pixels) > room:
            raise torch.OutOfMemoryError
        return hsv(operations, stack)

    backend.kernels = backend.kernels | {fusion.Hsv: cramped}
    assert are_equal(rows_of(backend, plan), expected)
    room = 0
    if on[1] == "cpu":
        with pytest.raises(BackendBroken, match="out of memory for a sample of"):
            backend.run(plan)
    else:
        found = rows_of(backend, plan)
        assert max(np.abs(found[row] - expected[row].astype(float)).mean() for row in expected) < 2


@dataclass(slots=True)
class Stamp(op.Operation):
    area: op.Crop
    colour: op.Colour
    gains: np.ndarray
    inverts: bool


def stamp(stamp, image):
    area = stamp.area
    image[area.top : area.top + area.height, area.left : area.left + area.width] = stamp.colour
    return (255 - image if stamp.inverts else image) * stamp.gains


def stamping(key, canvas):
    if key % 4 == 1:
        yield Stamp(op.Crop(key, 2, 9, 11), (1, key, 3), np.uint8([1, 0, 1]), inverts=key > 9)
    yield op.Flip(horizontal=True)


def test_what_the_table_lacks_runs_on_the_host_and_is_named(files, on, monkeypatch):
    monkeypatch.setitem(cpu.KERNELS, Stamp, stamp)
    block = block_of(files)
    decoded = worker_of(block, stamping, on)(block)
    assert decoded[blocks.ON_HOST].to_pylist() == [None, "Stamp", None, None] * 6
    assert all(map(np.array_equal, arrays_of(decoded)[1::2], made(files, stamping)[1::2]))


def test_a_new_kernel_is_a_function_and_a_line(files, monkeypatch):
    @dataclass
    class Lighten(op.Operation):
        least: int

    def lighten(lighten, images):
        return images.having(images.pixels.maximum(*images.each(lighten.least, dtype=np.uint8)))

    monkeypatch.setitem(KERNELS, Lighten, lighten)
    found = rows_of(backends.create("torch", "cpu"), plan_of(files, lambda key, _: [Lighten(key)]))
    plain = made(files, lambda *_: [])
    assert are_equal(found, {row: np.maximum(image, row) for row, image in enumerate(plain)})


def test_a_recipes_fault_fails_only_its_rows(files, on):
    def draw(key, canvas):
        yield from [op.Grey(1)] * (key % 3 == 0)
        yield op.Rotate(10, bilinear=True, fill=(1, 2, 3))

    block = block_of(files)
    found, expected = (worker_of(block, draw, at)(block)[blocks.FAILURE] for at in (on, ()))
    assert found == expected and found.null_count == 16


def test_the_trainers_default_type_changes_nothing(files, on):
    expected = made(files, anything := drawing(FOR_IMAGES.values(), 3), on)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert all(map(np.array_equal, made(files, anything, on), expected))
    finally:
        torch.set_default_dtype(torch.float32)


def test_large_arrays_arrive_whole(on):
    device, rng = Device(on[1]), np.random.default_rng(0)
    arrays = [rng.random((rows, 1000, 3), np.float32) for rows in (1500, 1, 701)]
    with device.current():
        assert np.array_equal(device.fetch(device.send(arrays[0][::-1])), arrays[0][::-1])
        assert np.array_equal(device.fetch(device.send_joined(arrays)), np.vstack(arrays).ravel())


def test_the_trainer_can_fork_beside_a_decode_thread(files, on):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(made, files, training, on).result()
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0


def test_a_decoder_that_crashes_on_regions_costs_only_the_regions(tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfrom nvidia import nvimgcodec\nnvimgcodec.Region = lambda *_: os._exit(139)\n"
    )
    pytest.importorskip("nvidia.nvimgcodec")
    monkeypatch.syspath_prepend(tmp_path)
    verdicts = startup.trial.__wrapped__("torch", "cpu")
    assert not verdicts["plain"] and "status 139" in verdicts["regions"]
    assert "decodes whole images" in caplog.text


@pytest.mark.parametrize(("visible", "expected"), [("", "1"), ("4, GPU-ab", "GPU-ab")])
def test_the_trial_sees_only_its_own_card(tmp_path, monkeypatch, visible, expected):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "print(os.environ['CUDA_VISIBLE_DEVICES'], sys.argv[-1], file=sys.stderr, flush=True)\n"
        "os._exit(1)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert startup.trial.__wrapped__("torch", "cuda:1")["plain"].endswith(f". {expected} cuda:0")


def test_the_trainers_default_device_changes_nothing(source, on):
    def first_images():
        pool = ingest.Pool(on[0], device=on[1].partition(":")[0], workers=0)
        with ingest.Loader(source, SMALL, batch_size=4, pool=pool) as loader:
            return next(iter(loader.torch(on[1])))["image"]

    with torch.device("meta" if on[1] == "cpu" else "cuda"):
        found = first_images()
    assert torch.equal(found, first_images())


def test_a_broken_back_end_is_an_error_unless_auto_chose_it(files, monkeypatch, caplog):
    monkeypatch.setattr(startup, "trial", lambda name, device: {"plain": "it crashed"})
    block = block_of(files)
    with pytest.raises(BackendBroken, match="torch back end does not work on cuda:99: it crashed"):
        worker_of(block, training, ("torch", "cuda:99"))(block)
    worker = worker_of(block, training, ("torch", "cuda:99", True))
    assert np.array_equal(arrays_of(worker(worker.plan(block))), made(files, training))
    assert "on the CPU instead" in caplog.text


def test_the_trial_passes(on):
    if on[1] == "cpu":
        from actors.worker import trial

        assert not trial.fault(backends.create(*on))
    else:
        verdicts = startup.trial(*on)
        assert not verdicts["plain"] and not verdicts["fuses"]
