"""The rounds of `steps.deduplication` for one run on one CPU thread, with a hash table of the visited points.

The table uses separate chaining through the ring buffer. An entry is a point's position in the sequence of
all visited points, counted from 1. Each bucket's chain runs from its newest entry to older ones, so a lookup
ends at the first entry that has left the ring buffer, and nothing is ever deleted.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.statements import DEFAULT_LANE_COUNT
from torchswarm.compiler.backends.llvm.values import I32, I64, Value
from torchswarm.compiler.frontend.random import UNIFORM_BITS, RandomStream, compute_threefry_by_operators
from torchswarm.swarm.state import CHOICE
from torchswarm.swarm.steps.deduplication import (
    MAX_POINT_COUNT,
    MAX_ROUNDS,
    RANDOM_ROUNDS,
    ROUNDS_PER_STEP_SIZE,
)

_WORD_BITS = 32


@dataclass
class _HashTable:
    """Emits the operations on the table. The fields are those of `VisitedHashes` and `VisitedIndex`."""

    builder: FunctionBuilder
    hashes: Memory
    newest_entries: Memory
    older_entries: Memory
    capacity: Value
    point_count: Value

    def insert_new_entries(self, indexed_count: Memory) -> None:
        """Adds the points that were recorded since the last call, or all points after a reset."""
        builder = self.builder
        start = builder.make_variable(indexed_count[0].cast(I64))
        with builder.emit_if(start.value > self.point_count):
            start.value = builder.constant(0)
            with builder.emit_loop(0, self.capacity) as bucket:
                self.newest_entries[bucket] = 0
        with builder.emit_loop(start.value.maximum(self._count_expired_entries()), self.point_count) as index:
            slot = index % self.capacity
            bucket = self._compute_bucket(self.hashes[slot])
            self.older_entries[slot] = self.newest_entries[bucket]
            self.newest_entries[bucket] = index + 1
        indexed_count[0] = self.point_count

    def contains_hash(self, point_hash: Value) -> Value:
        builder = self.builder
        expired_count = self._count_expired_entries()
        entry = builder.make_variable(self.newest_entries[self._compute_bucket(point_hash)].cast(I64))
        is_found = builder.make_variable(builder.constant(False, torch.bool))
        should_continue = builder.make_variable(entry.value > expired_count)
        with builder.emit_loop(0, self.capacity, condition=should_continue):
            slot = (entry.value - 1) % self.capacity
            is_found.value = self.hashes[slot].compare("eq", point_hash)
            entry.value = self.older_entries[slot].cast(I64)
            should_continue.value = ~is_found.value & (entry.value > expired_count)
        return is_found.value

    def _count_expired_entries(self) -> Value:
        return (self.point_count - self.capacity).maximum(0)

    def _compute_bucket(self, point_hash: Value) -> Value:
        return (point_hash.convert("zext", I64) * self.capacity) >> _WORD_BITS


@dataclass
class _Batch:
    """Emits the changes to the proposed points. The fields are as in `perturb_duplicates`."""

    builder: FunctionBuilder
    position: Memory
    points: Memory
    hash_terms: Memory
    batch_hashes: Memory
    minimum: Memory
    maximum: Memory
    variable_types: Memory
    key: Memory
    dim: Value

    def equals_earlier_point(self, particle: Value) -> Value:
        builder = self.builder
        point_hash = self.batch_hashes[particle].broadcast(DEFAULT_LANE_COUNT)
        is_unique = builder.make_variable(builder.constant(True, torch.bool))
        with builder.emit_loop(0, particle, DEFAULT_LANE_COUNT, condition=is_unique) as start:
            # An inactive lane holds 0, which matches as rarely as any other hash does.
            earlier_hashes = self.batch_hashes.load(start, DEFAULT_LANE_COUNT, particle - start)
            is_unique.value = earlier_hashes.compare("ne", point_hash).all()
        return ~is_unique.value

    def take_random_step(self, particle: Value, round_index: Value) -> None:
        """The scalar form of `deduplication._take_random_step`."""
        float_type = self.minimum[0].element_type
        stream = (-round_index + int(RandomStream.DEDUPLICATION)).cast(I32)
        words = compute_threefry_by_operators((self.key[0], self.key[1]), particle.cast(I32), stream)
        variable_uniform, uniform = (
            ((word >> (_WORD_BITS - UNIFORM_BITS)) & (2**UNIFORM_BITS - 1)).cast(float_type)
            * 2.0**-UNIFORM_BITS
            for word in words
        )
        scaled_uniform = variable_uniform * self.dim.cast(float_type)
        variable = scaled_uniform.convert("fptosi", I64).minimum(self.dim - 1)
        minimum = self.minimum[variable]
        maximum = self.maximum[variable]
        value = self.points[particle * self.dim + variable]

        max_step = (round_index // ROUNDS_PER_STEP_SIZE + 1).cast(float_type)
        step = (abs(uniform * 2.0 - 1.0) * max_step).call_intrinsic("floor") + 1.0
        nearby_value = (uniform < 0.5).select(value - step, value + step)
        random_value = minimum + (uniform * (maximum - minimum + 1.0)).call_intrinsic("floor")
        new_value = self.variable_types[variable].compare("eq", CHOICE).select(random_value, nearby_value)
        new_value = (new_value < minimum).select(minimum, new_value)
        self._set_variable(particle, variable, (new_value > maximum).select(maximum, new_value))

    def move_to_next_grid_point(self, particle: Value) -> None:
        """The scalar form of `deduplication._get_next_grid_points`."""
        builder = self.builder
        has_carry = builder.make_variable(builder.constant(True, torch.bool))
        with builder.emit_loop(0, self.dim, condition=has_carry) as variable:
            value = self.points[particle * self.dim + variable]
            has_carry.value = ~(value < self.maximum[variable])
            self._set_variable(
                particle, variable, has_carry.value.select(self.minimum[variable], value + 1.0)
            )

    def _set_variable(self, particle: Value, variable: Value, value: Value) -> None:
        offset = particle * self.dim + variable
        zero = self.builder.constant(0, torch.int32)
        term, _ = compute_threefry_by_operators((zero, zero), value.cast(I64).cast(I32), variable.cast(I32))
        self.batch_hashes[particle] = self.batch_hashes[particle] - self.hash_terms[offset] + term
        self.hash_terms[offset] = term
        is_changed = value.compare("ne", self.points[offset])
        self.position[offset] = is_changed.select(value, self.position[offset])
        self.points[offset] = value


def perturb_duplicates(
    builder: FunctionBuilder,
    *,
    hashes: Memory,
    point_count: Memory,
    newest_entries: Memory,
    older_entries: Memory,
    indexed_count: Memory,
    last_moved_round: Memory,
    capacity: Value,
    particles: Value,
    **batch_fields: Memory | Value,
) -> None:
    """Emits all the rounds. The arrays are fields of `State`, `VisitedHashes` and `VisitedIndex`.

    A changed variable's position becomes its integer value, also if the variable is log-scaled.
    """
    table = _HashTable(builder, hashes, newest_entries, older_entries, capacity, point_count[0].cast(I64))
    table.insert_new_entries(indexed_count)
    batch = _Batch(builder, **batch_fields)  # type: ignore[arg-type]

    has_duplicates = builder.make_variable(builder.constant(True, torch.bool))
    with builder.emit_loop(0, MAX_ROUNDS, condition=has_duplicates) as round_index:
        has_duplicates.value = builder.constant(False, torch.bool)
        # In descending order, each point is compared with the earlier ones before any of those has moved.
        with builder.emit_loop(0, particles) as reverse_index:
            particle = particles - 1 - reverse_index
            is_duplicate = builder.make_variable(builder.constant(False, torch.bool))
            with builder.emit_if(last_moved_round[particle].cast(I64).compare("eq", round_index - 1)):
                is_duplicate.value = table.contains_hash(batch.batch_hashes[particle])
            with builder.emit_if(~is_duplicate.value):
                is_duplicate.value = batch.equals_earlier_point(particle)
            with builder.emit_if(is_duplicate.value):
                with builder.emit_if(round_index < RANDOM_ROUNDS):
                    batch.take_random_step(particle, round_index)
                with builder.emit_if(round_index >= RANDOM_ROUNDS):
                    batch.move_to_next_grid_point(particle)
                last_moved_round[particle] = round_index
                has_duplicates.value = is_duplicate.value


def append_hashes(
    builder: FunctionBuilder,
    *,
    hashes: Memory,
    point_count: Memory,
    batch_hashes: Memory,
    capacity: Value,
    particles: Value,
) -> None:
    """Emits the equivalent of `deduplication._record_visited_points`, which touches every entry."""
    old_count = point_count[0].cast(I64)
    with builder.emit_loop(0, particles) as particle:
        hashes[(old_count + particle) % capacity] = batch_hashes[particle]
    new_count = old_count + particles
    point_count[0] = (new_count < MAX_POINT_COUNT).select(new_count, capacity)
