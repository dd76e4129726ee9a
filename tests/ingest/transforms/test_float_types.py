"""A recipe delivers the type of floats that it asks for."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import ingest
from ingest import transforms as T
from ingest.frameworks.torch.arrays import TorchLibrary
from tests.support.helpers import pipeline_of, raw_batch

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
NORMALIZE = v2.Normalize(MEAN, STD)
CHAINS = [
    lambda dtype: [v2.ToImage(), v2.ToDtype(dtype, scale=True)],
    lambda dtype: [v2.ToImage(), v2.ToDtype(dtype)],
    lambda dtype: [v2.ToImage(), v2.ToDtype(dtype, scale=True), NORMALIZE],
    lambda dtype: [v1.ToTensor(), NORMALIZE, v1.ConvertImageDtype(dtype)],
    lambda dtype: [v1.ToTensor(), v2.ToDtype(dtype), v2.Lambda(lambda x: 1 - x), NORMALIZE],
    lambda dtype: [v1.ToTensor(), v2.Lambda(lambda x: 1 - x), v2.ToDtype(dtype)],
    lambda dtype: [v1.ToTensor(), v2.ToDtype(dtype), v2.ToDtype(torch.float32)],
]


def first_batch(steps, face=lambda loader: loader.torch("cpu"), **options):
    source = ingest.open([{"image": PIXELS, "label": 1}] * 2)
    return next(iter(face(ingest.Loader(source, ingest.Recipe(steps), batch_size=2, **options))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("chain", CHAINS)
def test_torchvisions_conversions_give_its_type_and_values(chain, dtype):
    transform = v2.Compose(chain(dtype))
    expected = transform(Image.fromarray(PIXELS)).as_subclass(torch.Tensor)
    # torchvision rounds after each step, and we round once.
    torch.testing.assert_close(first_batch(transform)["image"][0], expected, atol=0.03, rtol=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", torch.bfloat16, jnp.bfloat16, np.float16])
def test_normalize_rounds_once_after_erasing_and_mixing(source, dtype):
    def steps(dtype):
        return [T.Normalize(MEAN, STD, dtype=dtype), T.RandomErasing(1), T.MixUp(num_classes=4)]

    wanted = torch.float16 if dtype is np.float16 else torch.bfloat16
    expected = first_batch(steps("float32"))["image"].to(wanted)
    torch.testing.assert_close(first_batch(steps(dtype))["image"], expected, atol=0, rtol=0)
    array = jnp.asarray(first_batch(steps(dtype), iter)["image"])
    assert f"torch.{array.dtype}" == str(wanted)
    assert np.array_equal(array.astype(np.float32), expected.float())
    recipe = ingest.Recipe([T.CenterCrop(8), *steps(dtype)])
    on_device = pipeline_of(source, recipe).finisher(TorchLibrary(torch.device("cpu")))
    assert on_device(raw_batch(source, recipe, [0, 1]))["image"].dtype == wanted


def test_views_and_ragged_rows_get_the_type_too():
    view = CHAINS[0](torch.bfloat16)
    batch = first_batch([T.Views([view], local=[view] * 2)])
    assert batch["image"].dtype == batch["local"].dtype == torch.bfloat16
    assert first_batch(view, ragged=["image"])["image"][0].dtype == torch.bfloat16


def test_what_cannot_be_delivered_is_refused(source, monkeypatch):
    with pytest.raises(ingest.ConfigError, match="dtype must be one of"):
        T.Normalize(MEAN, STD, dtype=torch.int8)
    with pytest.raises(ingest.ConfigError, match=r"end it with v2\.ToDtype"):
        first_batch([v1.ToTensor(), v2.Lambda(torch.Tensor.bfloat16)])
    steps = [T.Normalize(MEAN, STD, dtype="bfloat16")]
    with pytest.raises(ingest.ConfigError, match="Ray dataset cannot hold bfloat16"):
        ingest.Loader(source, ingest.Recipe(steps), batch_size=1).to_ray_dataset()
    monkeypatch.setattr("ingest.pipeline.numpy.find_spec", lambda name: None)
    assert first_batch(steps)["image"].dtype == torch.bfloat16
    with pytest.raises(ingest.ConfigError, match="pip install ml_dtypes"):
        first_batch(steps, iter)
