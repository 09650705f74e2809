"""A change that is not meant to alter a decision alters none. After one that is, run `python -m rig.walks`."""

import pytest

from rig.walks import RECORDED_WALKS, Walk, recorded_walks

RECORDED = recorded_walks()


@pytest.mark.parametrize("seed", range(RECORDED_WALKS))
def test_a_walk_goes_as_recorded(seed):
    assert Walk(seed).run() == RECORDED[seed]
