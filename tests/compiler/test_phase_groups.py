"""Phases that run in parallel over rows are separated wherever one row reads what another row writes."""

import pytest
import torch

from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.loop_program import group_phases
from torchswarm.compiler.ir.schedule import schedule_loops

ROW_COUNT = 7


def schedule_increment(target, guard=None):
    return schedule_loops({target: trace_function(lambda x: x + 1, target)}, ROW_COUNT, guard)


@pytest.mark.parametrize(("guard_name", "expected_group_count"), [("written", 2), ("unchanged", 1)])
def test_guard_waits_for_writes_to_the_rows_that_it_reads(guard_name, expected_group_count):
    arrays = {
        name: Array((ROW_COUNT,), torch.int32, name=name) for name in ("written", "unchanged", "guarded")
    }
    guard = trace_function(lambda x: x[0] == 0, arrays[guard_name])
    writer = schedule_increment(arrays["written"])
    guarded = schedule_increment(arrays["guarded"], guard)
    assert len(group_phases([writer, guarded])) == expected_group_count
    assert len(group_phases([guarded, writer])) == expected_group_count
