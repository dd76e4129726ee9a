"""The global generators around users' code."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ingest
from actors.user_code.seeds import seeded
from ingest import transforms as T


def draws():
    time.sleep(0)  # lets another thread in
    return random.random(), np.random.rand(), np.random.randn(), torch.rand(()).item()


def draws_of(key):
    with seeded(key):
        return draws()


def test_each_key_has_numbers_of_its_own_in_any_thread():
    keys = [0, 1, 2**32, 2**33, 2**64 - 2] * 40
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(draws_of, keys))
    assert found == [*map(draws_of, keys)]
    assert len({number for some in found[:3] for number in some[:3]}) == 9


def test_the_callers_numbers_go_on_as_if_nothing_had_happened():
    def sequence(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(draws(), between())[0] for _ in range(4)]

    def disturb():
        with pytest.raises(ZeroDivisionError), seeded(7):
            draws_of(8), np.random.seed(3), 1 / 0

    assert sequence(disturb) == sequence(lambda: None)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_map_in_the_trainers_process_shares_no_draws_with_it(source, executor, backend):
    def draw(sample, rng):
        time.sleep(0.004)
        return {**sample, "drawn": np.array([random.random(), np.random.rand(), torch.rand(())])}

    def train(batches):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        steps = [(batch["drawn"].tolist(), time.sleep(0.003), draws()) for batch in batches]
        return steps, draws()

    recipe = ingest.Recipe([T.CenterCrop(8), T.Map(draw)])
    pools = ingest.Pool(workers=0), ingest.Pool(backend, placement="trainer")
    alone, loader = (ingest.Loader(source, recipe, batch_size=4, pool=pool) for pool in pools)
    with loader:
        assert train(loader) == train([*alone])
