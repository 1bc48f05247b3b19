"""The records through which a launch passes its data to generated code. Every field is one int64 word.

The main loop receives the address of a `JobRecord`, from which it reaches everything else:

    JobRecord -> GroupRecord[] -> CallRecord[] -> the phase's function
                                               -> the program's table

A program's table holds the `bits` of each run-time argument, followed by a `BufferRecord` for each buffer.
"""

from __future__ import annotations

from typing import NamedTuple

WORD_BYTES = 8


class ChainRecord(NamedTuple):
    """The header of consecutive `JobRecord`s, which one thread runs in order."""

    main_loop_address: int
    job_count: int
    none_address: int  # of Python's None


class JobRecord(NamedTuple):
    """The parameters of one launch."""

    thread_count: int
    splits_rows: int  # 1 if the threads divide the rows of each run, and 0 if they divide the runs
    iteration_count: int
    run_count: int
    row_count: int
    active_address: int  # of an int32 for each run, which is positive while the run is active
    groups_address: int  # of the first `GroupRecord`
    group_count: int


class GroupRecord(NamedTuple):
    """A group of phases that need no barrier between them."""

    calls_address: int  # of the first `CallRecord`
    call_count: int
    block_rows: int  # the number of rows per call, or 0 if one thread runs the group once for all rows


class CallRecord(NamedTuple):
    """A call of one phase."""

    function_address: int
    table_address: int


class BufferRecord(NamedTuple):
    """The location of a buffer. Strides are in bytes.

    The last three fields are used only for a tensor that is bound with an entry index.
    """

    address: int
    stride: int  # between the instances of the buffer for consecutive runs, threads or subteams
    entry_indices_address: int = 0  # of an int32 for each run, which selects the entry that the run accesses
    entry_stride: int = 0
    max_entry_index: int = 0
