import json
import sys

import pytest
from helpers import write_photos
from processes import REPOSITORY, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

WITHOUT_EXTRAS = """
import sys
sys.modules.update(torch=None, torchvision=None, tensorflow=None, nvidia=None)
import ingest
assert "site" in ingest.__file__, ingest.__file__
with ingest.Loader(ingest.open("data/train"), ingest.recipes.imagenet(), batch_size=8) as loader:
    print([batch["image"].shape for batch in loader])
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(no_ray, tmp_path, origin):
    package = f"git+file://{REPOSITORY}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, REPOSITORY)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *flags, package)
    assert (site / "ingest/py.typed").exists()
    write_photos(tmp_path / "data/train", 16)
    write_photos(tmp_path / "data/val", 5)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert (
        run(sys.executable, "-c", WITHOUT_EXTRAS, **outside).stdout == f"{[(8, 3, 224, 224)] * 2}\n"
    )
    (tmp_path / "jobs.py").write_text("raise SystemExit('a file of the user')")
    flags = ["--workers", 2, "--epochs", 1, "--size", 16, "--batch-size", 4, "--json"]
    result = json.loads(run(site / "bin/ingest", "train", "data", *flags, **outside).stdout)
    assert (result["train_samples"], result["val_samples"]) == (16, 5)
