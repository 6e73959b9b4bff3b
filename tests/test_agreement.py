"""What ranks compare before they load."""

import pytest

import fd_loader as fd
from fd_loader.runtime.launch import Claim, check_claims


def test_ranks_must_cover_every_expert():
    with pytest.raises(fd.LoaderError, match="no rank holds expert 2, 3 of layer 5"):
        check_claims([Claim({}, {5: {2, 3}}), Claim({}, {5: {0, 2, 3}}), Claim({}, {})])
