"""torchvision's and timm's steps give the same tensors in a patched worker as they do here."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import io, tv_tensors
from torchvision import transforms as V
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from ingest.frameworks.torch import deferred
from tests.actors.deferred import chains

pytestmark = pytest.mark.filterwarnings("ignore")
in_worker = partial(chains.in_worker, install=deferred.speed_up_images)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = V.InterpolationMode.BICUBIC


def seen(value):
    if isinstance(value, list | tuple):
        return [*map(seen, value)]
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.stride(), value.double().numpy()
    return value


def outcomes(function, inputs):
    """With the same seeds, and with the next draw, which shows that as many were made."""
    torch.set_num_threads(1)
    results = []
    with torch.random.fork_rng([]):
        for seed, one in enumerate(inputs):
            random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)
            results += chains.outcome(lambda one: seen(function(one)), one), torch.rand(1).item()
    return results


def assert_same_in_worker(function, inputs, **options):
    found, used = in_worker(outcomes, function, inputs, **options)
    threads = torch.get_num_threads()
    assert found == outcomes(function, inputs)
    torch.set_num_threads(threads)
    return used


@pytest.fixture
def files(source):
    return [source.name(i) for i in range(0, 100, 8)]


def rgb(path):
    return Image.open(path).convert("RGB")


def timms():
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-n4-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"}
    return create_transform(48, is_training=True, interpolation="random", **options)


def version_1(*steps):
    return V.Compose([V.RandomResizedCrop(70), *steps, V.ToTensor(), V.Normalize(MEAN, STD)])


def version_2(*steps):
    floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)
    return v2.Compose([v2.RandomResizedCrop(70, interpolation=BICUBIC), *steps, *floats])


@pytest.mark.parametrize("vectors", [512, 256, 0])
@pytest.mark.parametrize(
    "transform",
    [
        version_1(V.RandomHorizontalFlip(), V.ColorJitter(0.4, 0.4, 0.4, 0.5), V.RandomGrayscale()),
        version_2(v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomRotation(20)),
    ],
)
def test_the_usual_recipes_stay_in_the_core(files, transform, vectors):
    used = assert_same_in_worker(lambda path: transform(rgb(path)), files, vectors=vectors)
    assert used.deferred == len(files) and not used.steps


@pytest.mark.parametrize(
    "make",
    [
        timms,
        lambda: version_1(V.RandAugment(4), V.Pad(3)),
        lambda: version_2(v2.TrivialAugmentWide(interpolation=V.InterpolationMode.BILINEAR)),
        lambda: V.Compose([V.Resize(50), V.FiveCrop(30), lambda crops: [*map(F.to_tensor, crops)]]),
        lambda: V.Compose([V.Grayscale(), V.ToTensor(), V.Normalize([0.5], [0.2])]),
        lambda: V.Compose([V.Resize((1, 9)), V.ToTensor()]),
        lambda: V.Compose(
            [V.PILToTensor(), V.ConvertImageDtype(torch.float32), V.Normalize(0.5, 2)]
        ),
        lambda: V.Compose([V.PILToTensor(), V.ConvertImageDtype(torch.float16)]),
        lambda: V.Compose([V.PILToTensor(), V.Normalize(MEAN, STD)]),
        lambda: V.Compose([V.ToTensor(), V.Normalize(MEAN, (1, 0, 1))]),
        lambda: V.Compose(
            [V.Resize((16, 16)), V.ToTensor(), V.Normalize(torch.rand(3, 16, 16), STD)]
        ),
        lambda: V.Compose([np.array, V.ToTensor(), V.Normalize(MEAN, STD, inplace=True)]),
        lambda: V.Compose([np.array, lambda array: array[::-1], V.ToTensor()]),
        lambda: v2.Compose([v2.ToImage(), v2.RandomCrop(9), v2.ToDtype(torch.float32)]),
        lambda: v2.Compose([v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32}, True)]),
        lambda: lambda image: version_2(v2.RandomVerticalFlip())(image, {"label": 3})[0],
        lambda: lambda image: F.convert_image_dtype(F.pil_to_tensor(F.hflip(image))),
    ],
)
def test_any_other_recipe_gives_the_same_tensor_or_error(files, make):
    transform = make()
    assert_same_in_worker(lambda path: transform(rgb(path)), files)


def test_a_changed_mean_and_a_hook_take_effect(files):
    def changing(path):
        (transform := version_1()).transforms[-1].mean = [random.random()] * 3
        if random.random() < 0.5:
            transform.transforms[-1].register_forward_hook(lambda *call: call[2].flip(1))
        return transform(rgb(path))

    assert_same_in_worker(changing, files)


def test_steps_that_the_script_has_replaced_run_as_it_wrote_them(files, monkeypatch):
    monkeypatch.setattr(V.Normalize, "forward", lambda self, image: image - image.max())
    monkeypatch.setattr(
        v2.Compose, "forward", lambda self, image: self.transforms[self.training](image)
    )
    assert_same_in_worker(
        lambda path: [make()(rgb(path)) for make in (version_1, version_2)], files
    )


@pytest.mark.parametrize("make", [version_1, version_2])
def test_the_last_steps_become_one(files, make):
    def divisions(path):
        (transform := make())(rgb(path))
        calls, divide = [], torch.Tensor.div_
        torch.Tensor.div_ = lambda *arguments: calls.append(1) or divide(*arguments)
        transform(rgb(path))
        return len(calls)

    assert in_worker(divisions, files[0])[0] == 0


def test_an_error_in_a_step_runs_no_step_twice(files):
    def counted(path):
        calls = []
        with pytest.raises(ValueError, match="invalid literal"):
            version_1(lambda image: calls.append(1) or int("x"))(rgb(path))
        return len(calls)

    assert in_worker(counted, files[0])[0] == 1


def test_a_patched_step_can_still_be_scripted():
    def scripted():
        return torch.jit.script(V.ConvertImageDtype(torch.float32))(
            torch.full((3, 2, 2), 51).byte()
        )

    assert in_worker(lambda: scripted().tolist())[0] == torch.full((3, 2, 2), 0.2).tolist()


@pytest.mark.parametrize("options", [{}, {"mode": "RGB", "apply_exif_orientation": True}])
def test_torchvisions_decoder_gives_its_bytes_or_its_error(data, tmp_path, options):
    for seed, file in chains.cases(range(40)):
        (tmp_path / f"{seed}.jpg").write_bytes(file)
    files = [path for path in (data / "odd").rglob("*.jp*g") if path.stat().st_size < 50_000]
    files += [*tmp_path.iterdir(), next((data / "odd").rglob("*.png"))]
    used = assert_same_in_worker(lambda path: io.read_image(str(path), **options), files)
    assert used.deferred > 3 and used.files
