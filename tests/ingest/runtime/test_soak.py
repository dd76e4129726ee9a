import pytest

from tests.support.soak import soak


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_soak(no_ray):
    result = soak(seconds=0, steps=4)
    assert result["digests"] == result["undisturbed"] and result["samples"] > 300
    assert [*result["faults"].values()] == [2] * 4 and result["store"]["refused"] >= 20
    assert not result["grew"], result
