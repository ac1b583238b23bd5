"""Slow programs as their users would write them, with only ld.watch added. benchmarks/watch.py runs the others."""

import pytest
from watch import SLOW, first_warning


@pytest.mark.torch
@pytest.mark.parametrize("program", [program for program, (files, _) in SLOW.items() if not files])
def test_the_first_warning_gives_the_true_cause(program):
    assert SLOW[program][1] in first_warning(program, limit_s=100)
