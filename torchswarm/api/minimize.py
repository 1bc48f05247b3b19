"""The one-call interface."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Never

import torch

from torchswarm.api.keywords import describe_unknown_keywords
from torchswarm.api.options import Options
from torchswarm.api.plan import plan_search
from torchswarm.api.result import Result
from torchswarm.api.run_loop import build_final_result, supervise_run
from torchswarm.api.swarm import Swarm
from torchswarm.devices.selection import find_tensor_device, select_device
from torchswarm.problem.execution import DEFAULT_EXECUTION
from torchswarm.problem.problem import build_problem
from torchswarm.swarm import engine_pool
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.move import Move
from torchswarm.swarm.topologies import Topology

Schedule = float | tuple[float, float] | Callable[[float], float]


def minimize(
    f: Callable[..., Any],
    bounds: Any = None,
    *,
    # The problem
    x0: Any = None,
    y0: Any = None,
    objectives: int | None = None,
    maximize: bool | Sequence[bool] | None = None,
    jac: Literal["autograd"] | Callable[..., Any] | bool | str | None = None,
    constraints: Any = None,
    equalities: Any = None,
    linear_equalities: Any = None,
    equality_tolerance: float | None = Options.equality_tolerance,
    integers: Any = None,
    data: Any = None,
    noisy: bool | None = None,
    vectorized: bool | None = None,
    numpy: bool | None = None,
    # The budget
    max_evaluations: int | None = Options.max_evaluations,
    particles: int | None = Options.particles,
    iterations: int | None = Options.iterations,
    max_steps: int | None = Options.max_steps,
    max_time: float | None = Options.max_time,
    target: float | None = Options.target,
    patience: int | None = Options.patience,
    tolerance: float = Options.tolerance,
    # Runs and execution
    runs: int = Options.runs,
    first_run: int = Options.first_run,
    seed: int | None = Options.seed,
    device: str | torch.device | None = Options.device,
    dtype: str | torch.dtype = Options.dtype,
    workers: int | None = None,
    actors: int | None = None,
    timeout: float | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    # The swarm
    front_size: int | None = Options.front_size,
    topology: str | os.PathLike[str] | Topology | Controller | Sequence[Any] | None = Options.topology,
    move: Move | None = Options.move,
    inertia: Schedule | None = Options.inertia,
    cognitive: Schedule | None = Options.cognitive,
    social: Schedule | None = Options.social,
    constriction: bool = Options.constriction,
    draws: Literal["coordinate", "particle"] | str = Options.draws,
    walls: Literal["probe", "bounce", "clip", "reflect", "wrap", "resample", "open"] | str = Options.walls,
    speed_limit: float | None = Options.speed_limit,
    failure_threshold: int = Options.failure_threshold,
    # Monitoring and recording
    callback: Callable[[Result], Any] | None = None,
    progress: bool = False,
    history: bool = Options.history,
    record_positions: bool = Options.record_positions,
    record_leaders: bool = Options.record_leaders,
    **unknown_keywords: Never,  # Never makes a type checker reject them too
) -> Result:
    """Minimizes `f` within `bounds`.

    Without `max_evaluations` or `iterations`, the default controller stops each run when it has converged:
    probes around the best point find no improvement, and independent restarts find no better point. Three
    searches that end at the same value suffice. If searches end at different values, the run lasts at least
    2,000 evaluations per dimension (500 if all are integers, 12,000 in a very wide or infinite box), and
    two to eight times as long as it took to find its best point. A run that does not converge ends at 20,000
    evaluations per dimension, kept between 40,000 and a million, but no sooner than iteration 1,000.
    `max_time` replaces that limit.

    A stated budget is planned for and spent. With `patience` or `tolerance` it is only a limit, as it is
    with `target` or `max_time` if it exceeds the default limit. The planning horizon then grows with the run.

    A size that exceeds the available memory, or a container's limit, is rejected before any allocation.

    Args:
        f: A function from points [n, D] to costs [n] or [n, 1], or a `PolicyTask`. NaN and +inf are never
            the best cost. A batch holds the points of all runs, run after run. The rows of stopped runs
            repeat their last points and are not counted. Those rows are omitted with `vectorized=False`,
            `data`, `workers`, `actors`, a fused function or a `PolicyTask`, and in experiments.
        bounds: A (low, high) for each variable, SciPy's `Bounds`, an array [runs, D, 2], or a dict or a list
            of `Real`, `Integer` and `Choice`. A `PolicyTask` needs none. Equal bounds fix a variable. Two
            pairs that could also mean (lows, highs), such as `([0, 1], [5, 9])`, are rejected. With `x0` and
            no `bounds`, the search is unbounded.

            Points are dicts if `bounds` is a dict, lists if it is a list with a `Choice`, and otherwise
            vectors. A vectorized `f` gets a dict or a list of columns [n]. A column holds floats, also for an
            `Integer`. A `Choice` of integers is int64, and one of other objects is a NumPy array of objects.
        x0: One initial point, up to `particles` of them, or [runs, k, D]. With `data` or bounds for each run,
            also [runs, D]. The result is never worse than these points. An infinite bound needs one.
        y0: The known value of `f` at each point of `x0`, which may then have any number of points. The best
            of them are the first iteration's particles, and `f` is not called there. They use none of
            `max_evaluations`, and train the surrogate model if there is one. Constraints are evaluated.
        objectives: The number of values that `f` gives for each point, up to 10. With more than one, `f`
            returns [n, objectives], and the result holds a Pareto set. The default budget is then 20,000
            evaluations. A point is dropped unless all its values are finite.
        maximize: Whether to maximize `f`, or a flag for each of its objectives. By default, only a
            `PolicyTask` is maximized.
        jac: The source of true gradients: "autograd" for a torch function, True if `f` returns (value,
            gradient), or a function that is called like `f`. A gradient has the shape of the points. For
            named variables it may be a dict, which need not have the discrete ones. Each particle is then
            a quasi-Newton descent that hops between local minima, with L-BFGS above 128 dimensions.

            With constraints, SQP uses the gradients. A constraint's Jacobian comes from a `LinearConstraint`,
            a `NonlinearConstraint`'s `jac` or autograd, and otherwise from finite differences of that
            constraint alone. With discrete variables too, SQP still evaluates a stencil of points. `jac`
            can't be combined with `noisy`, `actors`, a `PolicyTask`, or plain PSO.
        constraints: Inequalities, satisfied where ≤ 0: a function that returns [n] or [n, k], SciPy's
            `LinearConstraint`, `NonlinearConstraint` or `Bounds`, or a list of these. A SciPy constraint with
            `lb == ub` is an equality, and with `keep_feasible=True` `f` gets only points that satisfy it. A
            linear constraint reads a `Choice`'s value, which must be a number. With `data`, a function of two
            arguments is called like `f`, and any other gets [n, D].
        equalities: Equalities in the same forms, satisfied within `equality_tolerance` of 0.
        linear_equalities: SciPy's `LinearConstraint`s, onto which each point is projected within the bounds.
            A point that can't be projected is infeasible.
        equality_tolerance: By default 1e-6, or 1e-4 in float32.
        integers: The indices, or a boolean mask, of the variables that are rounded before evaluation.
        data: A tensor or an array with a row for each run, or a tuple or a dict of them. It is copied, and
            floats are cast to `dtype`. `f` then gets points [runs, n, D] and those runs' rows, or one point
            and one row with `vectorized=False`. Results have an axis of runs even for one row. To detect
            wrong broadcasting, `f` is called once with an empty batch, or else with up to three points that
            are not counted.
        noisy: Whether `f` is random. `fun` is then an unbiased estimate, even after an early stop, and
            `history.best` may rise. `target` and `patience` stop a run only if an estimate confirms them.
            After one iteration, `stderr` is NaN. Samples that are NaN or infinitely bad are left out of the
            mean and reported in `message`. A point loses to one that fails significantly less often.
            With None, a search whose length is unknown evaluates its best point again after about 50
            evaluations per dimension, and continues as a noisy one if the value differs. With `patience`,
            or if `target` is reached earlier, there is no such test.
        vectorized: False for a function of one point. With None, a square batch can't reveal such a function
            by its result's shape, so `f` may get an empty batch and then up to four points that are not
            counted. True skips that check.
        numpy: True passes NumPy arrays, and False passes tensors. With None, `f` gets tensors unless its
            first call raises TypeError or AttributeError. A call that torch and NumPy interpret differently
            (`std`, `var`, `repeat`, `nonzero`, or `sort` with its result unused) is then an error.
        max_evaluations: The budget of each run. Without `particles` and `iterations`, the default controller
            uses about 5 + 3 ln D particles, and more with noise or from 3,000 evaluations per dimension. It
            spends the whole budget, so the last batch may be shorter. Otherwise only whole iterations run.
        particles: The number of points in an iteration, by default 40. A search until convergence has 7 in
            2 dimensions, 11 in 5 and 21 in 20, or 40 with `patience`.
        iterations: The budget of each run. The initial evaluation is iteration 1. A noisy search, or one
            without the default controller, makes no test of convergence and runs 1,000 by default.
        max_steps: The budget of a `PolicyTask`, in simulated steps.
        max_time: The time limit in seconds, from the first iteration and including pauses. Loading a swarm
            restarts the clock.
        target: A run stops when it reaches this value, or without a budget when it has converged.
        patience: A run stops after this many iterations without improvement. Under the default controller,
            the last of them probes around the best point, so that a run seldom stops on a slope.
        tolerance: The absolute improvement that `patience` ignores. Without `patience`, the difference of
            values that the test of convergence ignores, which then applies within a stated budget too. By
            default that test ignores improvements of 1e-9 plus 1e-12 of the value, and takes values within
            1,000 times that as equal. The absolute part shrinks if random points span a range below 1.
        runs: The number of independent runs in the batch.
        first_run: The index of the first run. A run depends only on its index and on `seed`.
        seed: The random seed. None takes one from the operating system.
        device: "cpu", "cuda" or "auto". By default, the device of `x0`, `bounds` or `data`. MPS is rejected,
            because it has no float64.
        dtype: float64 or float32.
        workers: The number of local processes that share a costly `f` and the constraints, or -1 for one
            per core. Each call gets one point, as a batch of one if `f` is vectorized. Unless `particles`
            is set, the swarm is made large enough to keep the workers busy.
        actors: The number of Ray actors among which the evaluations are divided, in place of `workers`.
        timeout: The seconds after which a call is killed and fails. Calls then run in another process,
            also without `workers`.
        on_error: What an exception, a timeout or a dead worker does. "raise" ends the search, and the
            exception's `swarm` keeps every finished evaluation. "skip" ranks the point last, and counts it
            in the result's `failed_evaluations`.
        front_size: With several objectives, the maximum number of points in the result: 100 by default,
            and at most 2,000.
        topology: "learned", "global", "local", "von_neumann", "dynamic", "random", a list of each particle's
            neighbours, a boolean adjacency matrix, a `Topology`, a `Controller`, or a saved controller's
            path. The default is "learned", or "local" if `move`, a coefficient, `constriction`, `draws` or
            `speed_limit` is set. Above 128 particles, "dynamic" gives each particle at most 8 edges.
        move: The only move to use: one of `moves`, or a custom `Move`. By default, the particle swarm's.
        inertia: The inertia weight, by default 0.7298: a number, a (first, last) pair, or a function of the
            fraction of the budget used. A function is limited to 10⁷ iterations.
        cognitive: The acceleration towards the personal best, by default 1.496, in the same forms.
        social: The acceleration towards the leader's personal best, by default 1.496, in the same forms.
        constriction: Whether to use Clerc and Kennedy's form. The factor χ then follows from `cognitive` and
            `social`, which default to 2.05, and scales all three terms.
        draws: Whether each "coordinate" or each "particle" gets its own random numbers.
        walls: The rule for a coordinate that leaves the bounds. "clip" clips it, "bounce" also reverses its
            velocity, "reflect" mirrors it, "wrap" is periodic, and "resample" draws it again. "open" uses the
            bounds only for initialization, except for integers, log variables, choices and linear equalities.

            "probe" bounces, unless the personal best and the leader's are together within 0.1% of the width
            from the bound and the speed is at most 10% of the width. The coordinate then stops at the bound,
            and sometimes tries a distance drawn over all magnitudes. That finds optima on or near a bound.
            The built-in `moves` handle the bounds themselves, under every rule but "open".
        speed_limit: The maximum velocity of each coordinate, in box widths, or None.
        failure_threshold: The iterations without improvement after which a particle of the dynamic topology
            changes its edges.
        callback: Gets the result so far after each iteration, and stops the search by returning True or by
            raising StopIteration.
        progress: Whether to show a progress bar.
        history: Whether to record each iteration's best value in the result's `history`.
        record_positions: Whether to record every point and its value too, for `history.to_dataframe()`.
        record_leaders: Whether to record each particle's leader too.
        unknown_keywords: Any other keyword raises TypeError, which names the replacement of one from SciPy.

    Returns:
        The best point of each run with its value, or each run's Pareto set.
    """
    if unknown_keywords:
        valid_keywords = inspect.signature(minimize).parameters
        raise TypeError(describe_unknown_keywords("minimize", unknown_keywords, valid_keywords))
    if not callable(f):
        raise TypeError(f"the objective must be callable, not {f!r:.80}")
    problem = build_problem(
        f,
        bounds,
        x0=x0,
        y0=y0,
        objectives=objectives,
        maximize=maximize,
        jac=jac,
        constraints=constraints,
        equalities=equalities,
        linear_equalities=linear_equalities,
        integers=integers,
        data=data,
        noisy=noisy,
        vectorized=vectorized,
        numpy=numpy,
    )
    options = Options(
        particles=particles,
        iterations=iterations,
        topology=topology,
        move=move,
        runs=runs,
        first_run=first_run,
        seed=seed,
        dtype=dtype,
        equality_tolerance=equality_tolerance,
        front_size=front_size,
        inertia=inertia,
        cognitive=cognitive,
        social=social,
        constriction=constriction,
        draws=draws,
        walls=walls,
        speed_limit=speed_limit,
        failure_threshold=failure_threshold,
        target=target,
        patience=patience,
        tolerance=tolerance,
        max_evaluations=max_evaluations,
        max_steps=max_steps,
        max_time=max_time,
        history=history,
        record_positions=record_positions,
        record_leaders=record_leaders,
    )
    execution = DEFAULT_EXECUTION.override(workers, timeout, on_error, actors)
    plan = plan_search(problem, options, execution.workers, allows_unknown_length=True)
    device = select_device(device or find_tensor_device(x0, bounds, data), problem, plan.settings, execution)
    swarm = Swarm.from_plan(problem, plan, device)
    swarm.execution = execution if actors is None else replace(execution, actors=1)
    with supervise_run(swarm, None, callback, progress, execution) as loop:
        loop.run()
    result = build_final_result(loop)
    if swarm.pooled_engine is not None:
        engine_pool.release_engine(swarm.pooled_engine)
    return result
