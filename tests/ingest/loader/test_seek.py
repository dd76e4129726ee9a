"""Jumps that follow each other at once, with work under way, neither hang nor change a sample."""

import random
from itertools import islice

import pytest

import ingest
from tests.support.helpers import SMALL, ids_of


def jump_about(source, seed, jumps):
    chance = random.Random(seed)
    options = chance.choice([{}, {"last": "short"}, {"last": "pad"}, {"steps_per_epoch": 7}])

    def loader(**more):
        ranks = chance.randint(1, 4)
        place = {"batch_size": chance.randint(1, 24), "rank": ranks - 1, "world_size": ranks}
        return [ingest.Loader(source, SMALL, **place, **options, **own) for own in ({}, more)]

    tested, fresh = loader(pool=ingest.Pool(workers=0))
    with tested:
        for _ in range(jumps):
            other = loader()[0]
            other.set_epoch(chance.randrange(3), step=chance.choice([0, 1, len(other) - 1]))
            epoch, step = (
                chance.choice([0, 1, 2, 3, 10**9]),
                chance.choice([None, 0, 1, len(fresh)]),
            )
            steps, found = chance.choice([0, 1, 2, 3]), []
            for one in (tested, fresh):
                one.load_state_dict(other.state_dict())
                one.set_epoch(epoch, step=step)
                found.append(ids_of(islice(one, steps)))
            fresh.close()
            assert found[0] == found[1] and tested.state_dict() == fresh.state_dict()


@pytest.mark.parametrize("name", ["tar", "tar gz"])
def test_set_epoch_straight_after_load_state_dict(executor, written, name):
    source = ingest.open(written(name), shuffle_memory=200_000)
    for seed in range(2):
        jump_about(source, seed, 8)
