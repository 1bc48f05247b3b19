"""Lays out the records of `tables` and the scratch memory for a sequence of loop programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from torchswarm.compiler.backends.llvm.phases import compile_phases
from torchswarm.compiler.backends.llvm.statements import DEFAULT_LANE_COUNT
from torchswarm.compiler.backends.llvm.tables import (
    WORD_BYTES,
    BufferRecord,
    CallRecord,
    GroupRecord,
    JobRecord,
)
from torchswarm.compiler.ir.loop_program import LoopProgram, group_phases
from torchswarm.compiler.runtime.steps import TensorBinding

# The scratch memory for one block of rows, which should stay in the L1 data cache. Chosen empirically.
_BLOCK_SCRATCH_BYTES = 24 * 1024
# The upper limit of the rows in a block. Chosen empirically.
_MAX_BLOCK_ROWS = 128
# The size of a cache line on x86-64. Each instance of a scratch buffer is padded to a multiple of it.
_CACHE_LINE_BYTES = 64


class LaunchPlan:
    """A template of all the records of a launch, as one array of words that starts with the `JobRecord`.

    A plan does not depend on the addresses of the bound tensors, so launchers share it. Each launcher copies
    `words` and relocates the copy.

    Attributes:
        words: The template.
        internal_relocations: The indices of the words that hold a byte offset from the start of `words`.
        scratch_relocations: The indices of the words that hold a byte offset into the scratch memory.
        scratch_bytes: The size of the scratch memory that each launcher allocates.
        record_starts: For each tensor's name, the index of the first word of each `BufferRecord` for it.
        record_words: [record, field]: the indices of all the words of those records.
        record_tensors: [record]: the position of each record's tensor among the keys of `record_starts`.
        row_work: The number of elements per row in the largest row-parallel statement.
        serial_work: The number of elements in the largest other statement.
    """

    def __init__(
        self,
        programs: Sequence[LoopProgram],
        bindings: Mapping[str, TensorBinding],
        thread_count: int,
        subteam_count: int,
    ) -> None:
        self.row_work = max([DEFAULT_LANE_COUNT, *(program.work.per_row for program in programs)])
        self.serial_work = max([0, *(program.work.other for program in programs)])

        layout = _TableLayout(_choose_block_rows(programs), thread_count, subteam_count)
        table_offsets = [layout.add_program_table(program) for program in programs]
        layout.add_groups(programs, compile_phases(programs, bindings), table_offsets)
        self.words = np.array(layout.words, np.int64)
        self.internal_relocations = np.array(layout.internal_relocations, np.int64)
        self.scratch_relocations = np.array(layout.scratch_relocations, np.int64)
        self.scratch_bytes = layout.scratch_bytes
        self.record_starts = layout.record_starts

        # With these index arrays, a launcher fills in all the tensors' records in one NumPy assignment.
        starts_by_tensor = list(self.record_starts.values())
        all_starts = np.array([start for starts in starts_by_tensor for start in starts], np.int64)
        self.record_words = all_starts[:, None] + np.arange(len(BufferRecord._fields))
        self.record_tensors = np.array(
            [position for position, starts in enumerate(starts_by_tensor) for _ in starts], np.int64
        )


class _TableLayout:
    """Appends records to a list of words, and allocates scratch memory. See `LaunchPlan` for the results."""

    def __init__(self, block_rows: int, thread_count: int, subteam_count: int) -> None:
        self._block_rows = block_rows
        self._thread_count = thread_count
        self._subteam_count = subteam_count
        self.words = [0] * len(JobRecord._fields)
        self.internal_relocations: list[int] = []
        self.scratch_relocations: list[int] = []
        self.scratch_bytes = 0
        self.record_starts: dict[str, list[int]] = {}

    def add_program_table(self, program: LoopProgram) -> int:
        """Appends the program's arguments and buffer records, and returns the table's byte offset."""
        words = self.words
        table_offset = WORD_BYTES * len(words)
        words += [argument.bits for argument in program.arguments]
        for buffer, dtype in zip(program.buffers, program.code.buffers, strict=True):
            if buffer.name is not None:
                self.record_starts.setdefault(buffer.name, []).append(len(words))
                words += BufferRecord(address=0, stride=0)
            elif buffer.data is not None:
                words += BufferRecord(address=buffer.data.data_ptr(), stride=0)
            else:
                self.scratch_relocations.append(len(words) + BufferRecord._fields.index("address"))
                words += self._allocate_scratch(buffer.size * dtype.itemsize, buffer.per_row)
        return table_offset

    def _allocate_scratch(self, byte_count: int, per_row: bool) -> BufferRecord:
        """Reserves `byte_count` bytes for each subteam or, if `per_row`, for each row of a thread's block."""
        if per_row:
            instance_bytes = byte_count * self._block_rows
            instance_count = self._thread_count
        else:
            instance_bytes = byte_count
            instance_count = self._subteam_count
        cache_line_count = (instance_bytes + _CACHE_LINE_BYTES - 1) // _CACHE_LINE_BYTES
        record = BufferRecord(address=self.scratch_bytes, stride=cache_line_count * _CACHE_LINE_BYTES)
        self.scratch_bytes += record.stride * instance_count
        return record

    def add_groups(
        self,
        programs: Sequence[LoopProgram],
        phase_addresses: Sequence[Sequence[int]],
        table_offsets: Sequence[int],
    ) -> None:
        """Appends the call records and the group records, and points the job record at the groups."""
        words = self.words
        group_records = []
        for group in group_phases(programs):
            block_rows = self._block_rows if group.by_rows else 0
            group_records.append(GroupRecord(WORD_BYTES * len(words), len(group.calls), block_rows))
            for program_index, phase_index in group.calls:
                self.internal_relocations.append(len(words) + CallRecord._fields.index("table_address"))
                words += CallRecord(phase_addresses[program_index][phase_index], table_offsets[program_index])

        # The launcher sets the job record's other fields.
        groups_address_index = JobRecord._fields.index("groups_address")
        self.internal_relocations.append(groups_address_index)
        words[groups_address_index] = WORD_BYTES * len(words)
        words[JobRecord._fields.index("group_count")] = len(group_records)
        for record in group_records:
            self.internal_relocations.append(len(words) + GroupRecord._fields.index("calls_address"))
            words += record


def _choose_block_rows(programs: Sequence[LoopProgram]) -> int:
    """Returns how many rows fit in `_BLOCK_SCRATCH_BYTES`, rounded down to whole vectors if possible."""
    row_bytes = max(1, *map(_count_scratch_bytes_per_row, programs))
    block_rows = min(max(_BLOCK_SCRATCH_BYTES // row_bytes, 1), _MAX_BLOCK_ROWS)
    if block_rows > DEFAULT_LANE_COUNT:
        block_rows -= block_rows % DEFAULT_LANE_COUNT
    return block_rows


def _count_scratch_bytes_per_row(program: LoopProgram) -> int:
    buffers = zip(program.buffers, program.code.buffers, strict=True)
    return sum(buffer.size * dtype.itemsize for buffer, dtype in buffers if buffer.per_row)
