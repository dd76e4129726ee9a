"""Each example that moved to `ingest.DataLoader` learns as much as it did before."""

import re
import sys

import pytest

from tests.support.processes import REPOSITORY, run


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("style", ["torchvision", "timm", "hugging_face"])
def test_the_accuracy_stays(no_ray, cifar, tmp_path, style):
    moved, before = REPOSITORY / f"examples/from_{style}.py", tmp_path / "before.py"
    text, changes = re.subn(r"(?m)^.*  # was: ", "", moved.read_text())
    assert changes == 1 and "ingest" not in text.rpartition('"""')[2]
    before.write_text(text)
    cache = {"HF_DATASETS_CACHE": str(tmp_path)}
    ours, theirs = (run(sys.executable, s, cifar, 5, **cache).stdout for s in (moved, before))
    assert "takes the fast path" in ours
    ours, theirs = (float(output.split()[-1]) for output in (ours, theirs))
    print(style, ours, theirs)
    # Two draws of 1,000 test images differ by 0.02 on average.
    assert theirs > 0.3 and ours > theirs - 0.05
