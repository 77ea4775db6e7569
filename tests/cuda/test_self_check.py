"""`auto` checks the emulated kernels as it would on a card where Triton cannot run."""

import os
import warnings
from unittest import mock

from dpr_kernels import SlowBackendWarning, backend_for
from dpr_kernels.dispatch import backend_choice, self_check
from tests.cuda.emulation import Gpu, take_launches
from tests.dpr_calls import assert_right, make_call, only_training


def first_use(cache, options, trained):
    """The back end that `auto` takes, the launches of a call after that, and the warnings."""
    call = only_training(make_call((3, 5, 8), (3,), 8, 4, **options), *trained)
    with (
        mock.patch.dict(backend_choice.PREFERRED, cpu=("cuda",)),
        mock.patch.dict(self_check._verdicts, clear=True),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)),
        warnings.catch_warnings(record=True, action="always", category=SlowBackendWarning) as caught,
    ):
        chosen = backend_for(**call)
        take_launches()
        assert_right(call, "auto")
    return chosen, len(take_launches()), [str(warning.message) for warning in caught]


def test_auto_takes_kernels_that_pass(emulate, tmp_path):
    found = emulate(Gpu(), first_use, tmp_path, {"masked": True, "top_k": 2}, ["x", "proj_weight"])
    assert found == ("cuda", 6, [])


def test_auto_passes_over_kernels_that_are_wrong_only_on_long_inputs(emulate, tmp_path):
    # Spread over this many multiprocessors, the check's input would give no warp a second turn.
    gpu = Gpu(multiprocessors=132, bug="every second turn left out")
    chosen, launches, (warning,) = emulate(gpu, first_use, tmp_path, {}, [])
    assert (chosen, launches) == ("reference", 0)
    assert "'cuda' gave a wrong result on this card" in warning
