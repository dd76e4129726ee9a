import json
import sys

import pytest
from helpers import write_photos
from processes import REPOSITORY, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

WITHOUT_EXTRAS = """
import hashlib, json, sys
sys.modules.update(torch=None, torchvision=None, tensorflow=None, nvidia=None)
import ingest
from actors.media import library
with ingest.Loader(ingest.open("data/train"), ingest.recipes.imagenet(), batch_size=8) as loader:
    batches = [(b["image"].shape, hashlib.sha256(b["image"].tobytes()).hexdigest()) for b in loader]
print(json.dumps([ingest.__file__, library.why_not(), batches]))
"""


@pytest.mark.parametrize("origin", ["wheel", "git", "no compiler"])
def test_installed_outside_the_checkout(no_ray, tmp_path, origin):
    package = f"git+file://{REPOSITORY}"
    if origin != "git":  # The wheel is built from the sdist.
        compiler = {"CC": str(tmp_path / "missing")} if origin == "no compiler" else {}
        run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, REPOSITORY, **compiler)
        (package,) = tmp_path.glob("*.whl")
        assert package.name.endswith("-py3-none-any.whl") == bool(compiler)
    site = tmp_path / "site"
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *flags, package)
    assert (site / "ingest/py.typed").exists()
    write_photos(tmp_path / "data/train", 16)
    write_photos(tmp_path / "data/val", 5)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    script = sys.executable, "-c", WITHOUT_EXTRAS
    place, why_not, batches = json.loads(run(*script, **outside).stdout)
    assert place.startswith(str(site))
    assert "not built" in why_not if origin == "no compiler" else why_not is None
    assert [shape for shape, _ in batches] == [[8, 3, 224, 224]] * 2
    assert batches == json.loads(run(*script, cwd=tmp_path, INGEST_CORE="0").stdout)[2]
    (tmp_path / "jobs.py").write_text("raise SystemExit('a file of the user')")
    flags = ["--workers", 2, "--epochs", 1, "--size", 16, "--batch-size", 4, "--json"]
    result = json.loads(run(site / "bin/ingest", "train", "data", *flags, **outside).stdout)
    assert (result["train_samples"], result["val_samples"]) == (16, 5)
