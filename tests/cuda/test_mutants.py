"""The emulator catches the bugs that it is there for."""

import pytest

from tests.cuda.bugs import DPR_BARRIERS
from tests.cuda.emulation import FALLING, RISING, CaughtError, Gpu
from tests.dpr_calls import assert_right, make_call

# x's shape, the widths, d_c and K, each as small as will reach the code.
TILES = ((15, 13, 5), (2, 3), 8, 5)
PANELS = ((5, 13, 136), (2,), 72, 5)


def check_right(sizes):
    assert_right(make_call(*sizes), "cuda")


def try_everything(emulate, name):
    for sizes in (TILES, PANELS):
        for order in (RISING, FALLING):
            emulate(Gpu(90, order, 1, name), check_right, sizes)


def test_with_no_switch_on_the_copy_is_right(emulate):
    try_everything(emulate, None)


@pytest.mark.parametrize("name", DPR_BARRIERS)
def test_a_removed_barrier_is_caught(emulate, name):
    with pytest.raises(CaughtError, match="relative error"):
        try_everything(emulate, name)


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("halo one row short", "relative error"),
        ("window one token early", "relative error"),
        ("mask one token long", "relative error"),
        ("no wait for x", "relative error|copies under way"),
        ("no wait for the weights", "relative error|copies under way"),
        ("no warp barrier", "relative error"),
        ("misaligned vectors", "misaligned address"),
        ("one row past the end", "AddressSanitizer: heap-buffer-overflow"),
    ],
)
def test_a_typo_is_caught(emulate, name, report):
    with pytest.raises(CaughtError, match=report):
        try_everything(emulate, name)
