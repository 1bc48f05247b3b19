"""The engine: the state of a batch of swarms, the steps of an iteration, topologies and moves.

    engine                `Engine`, which runs the steps and calls the controller
    host_loop             runs a small batch on a Python objective, with one native call per iteration
    settings              `Settings`, which stay fixed during a search
    stopping              the criteria that end a run early
    state                 `State`, the tensors that the steps update in place
    allocation            allocates the state, after checking that it fits in memory
    steps/                the steps of an iteration, which `steps.assembly` lists in order
    evaluation            the interface between the engine and an evaluator
    ranking               the order of points: by violation, then cost, then index
    known_points          the points whose values `y0` gives
    move                  `Move`, the interface of a search method
    moves/                the built-in moves
    topologies            the neighborhoods of particles
    cpu/, cuda/           the custom kernels of the dynamic topology and of the deduplication
    controller            `Controller`, the base class of those in `torchswarm.controllers`
    decision_validation   validates what a user's controller wrote to the state
    snapshots             validates and restores a stored state
    migrations            converts a snapshot from an earlier format version
    engine_pool           finished engines, for reuse by searches with the same settings
    interrupts            defers Ctrl-C until the state is consistent

The public class `Swarm` is in `torchswarm.api.swarm`.
"""
