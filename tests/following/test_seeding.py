"""Examples and calls get the same random numbers just where a loop of plain calls does."""

import copy
import pickle
import random

import numpy as np
import pytest
from numpy.random import PCG64, Generator, SeedSequence, default_rng
from scipy import stats
from scipy.stats import qmc

import tapelib as tl
from tapelib.errors import StateError
from tests.support.numerical import assert_close

STILL, MOVING, PYTHONS = default_rng(5), default_rng(6), random.Random(1)
BITS, SEQUENCE, STORED = PCG64(2), SeedSequence(3), pickle.dumps(STILL)


def restored(x):
    STILL.bit_generator.state = pickle.loads(STORED).bit_generator.state
    return x * STILL.normal()


def seeded_for_a_while(generator):
    saved = generator.getstate()
    generator.seed(1)
    number = generator.random()
    generator.setstate(saved)
    return number


def twice_the_same(x):
    saved = MOVING.bit_generator.state
    first = MOVING.normal()
    MOVING.bit_generator.state = saved
    return x * first + 1e6 * (MOVING.normal() - first)


def with_a_twin(x):
    twin = copy.deepcopy(MOVING)
    return x * (first := MOVING.normal()) + 1e6 * (twin.normal() - first)


def reseeded(x):
    generator = random.Random(1)
    generator.seed(None)
    return x * generator.random()


SEEDED = {
    "rvs": lambda x: stats.lognorm.rvs(x, random_state=1),
    "rvs by position": lambda x: x * stats.norm(0, 1).rvs(None, default_rng(1)),
    "frozen": lambda x: x * stats.multivariate_normal([0], [[1]], seed=1).rvs(),
    "a class with a seed": lambda x: x * qmc.LatinHypercube(1, seed=1).rng.random(),
    "deepcopy": lambda x: x * copy.deepcopy({"rng": STILL})["rng"].normal(),
    "copy": lambda x: x * copy.copy(PYTHONS).random(),
    "pickle": lambda x: x * pickle.loads(STORED).normal(),
    "spawn": lambda x: x * default_rng(1).spawn(2)[1].normal(),
    "jumped": lambda x: x * Generator(BITS.jumped()).normal(),
    "sequence": lambda x: x * default_rng(SEQUENCE).normal(),
    "state": restored,
    "for a while": lambda x: x * seeded_for_a_while(PYTHONS),
}
UNSEEDED = {
    "rvs": lambda x: stats.norm.rvs(x),
    "sample": lambda x: x * stats.Normal().sample(),
    "sample from a generator": lambda x: x * stats.Normal().sample(rng=MOVING),
    "new bits": lambda x: x * Generator(PCG64()).normal(),
    "old bits": lambda x: x * Generator(BITS).normal(),
    "shallow copy": lambda x: x * copy.copy({"rng": MOVING})["rng"].normal(),
    "new sequence": lambda x: x * default_rng(SeedSequence()).normal(),
    "spawned sequence": lambda x: x * default_rng(SEQUENCE.spawn(1)[0]).normal(),
    "spawned generator": lambda x: x * MOVING.spawn(1)[0].normal(),
    "system": lambda x: x * random.SystemRandom().random(),
    "reseeded": reseeded,
    "after a while": lambda x: x * seeded_for_a_while(PYTHONS) * PYTHONS.random(),
    "state": twice_the_same,
    "twin": with_a_twin,
}


def mapped(f):
    return tl.vmap(f)(np.ones(3))


def traced(f):
    return list(map(tl.function(f), np.ones(3)))


@pytest.mark.parametrize("thrice", [mapped, traced])
class TestThreeExamplesOrCalls:
    @pytest.mark.parametrize("name", SEEDED)
    def test_share_what_is_seeded(self, thrice, name):
        assert_close(thrice(SEEDED[name]), [SEEDED[name](1.0)] * 3)

    @pytest.mark.parametrize("name", UNSEEDED)
    def test_differ_otherwise(self, thrice, name):
        found = thrice(UNSEEDED[name])
        assert len(set(found)) == 3 and np.max(np.abs(found)) < 10


def peeking(x):
    return x * copy.deepcopy(MOVING).normal() + MOVING.normal()


def leaving_no_trace(x):
    saved = MOVING.bit_generator.state
    number = MOVING.normal()
    MOVING.bit_generator.state = saved
    return x * number


@pytest.mark.parametrize("f", [peeking, leaving_no_trace])
def test_what_shows_only_after_the_draw_is_refused(f):
    with pytest.raises(StateError, match="same random numbers"):
        mapped(f)


def test_a_draw_in_code_that_is_not_followed_is_refused_unless_it_is_seeded():
    series = pytest.importorskip("pandas").Series(np.arange(9.0))
    with pytest.raises(StateError, match="not followed"):
        mapped(lambda x: x * series.sample(3).sum())
    wanted = series.sample(3, random_state=1).sum()
    assert_close(mapped(lambda x: x * series.sample(3, random_state=1).sum()), [wanted] * 3)
