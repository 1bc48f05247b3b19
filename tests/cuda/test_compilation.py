"""Compiles the kernels that the library launches, for GPU architectures that need not be present."""

import dataclasses
import functools
import os
import re
import subprocess
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from experiments.curve_fits.models import CASES
from tests.engines import create_engine, create_settings, run_engine
from torchswarm.api.swarm import Swarm
from torchswarm.compiler.backends.triton import driver, kernel
from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.schedule import schedule_loops
from torchswarm.compiler.runtime.dispatch import use_backend
from torchswarm.fitting.cuda.kernel import FitKernel
from torchswarm.fitting.levenberg_marquardt import Task, get_layout
from torchswarm.fitting.losses import Loss
from torchswarm.fitting.model import CurveModel
from torchswarm.fitting.observations import Observations
from torchswarm.fitting.tracing import trace_model
from torchswarm.objectives import functions
from torchswarm.objectives.fused import fuse
from torchswarm.policies.task import PolicyTask
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.settings import Coefficients
from torchswarm.swarm.topologies import TOPOLOGIES

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs the compiler")

# ptxas may spill a few registers to fit one more thread block on a multiprocessor. Chosen empirically.
MAX_SPILL_BYTES = 512
# A sum across a warp takes five shuffles. In a wrong layout, a step of a wide network takes hundreds.
MAX_TILE_SHUFFLES = 32


@pytest.fixture
def binaries(arch, monkeypatch):
    """Replaces each launch by a compilation for compute capability `arch`. Yields the results by name."""
    binaries_by_name = {}
    mock_driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, kernel.WARP_SIZE),
        get_current_device=lambda: f"sm_{arch}",  # Triton caches compiled kernels by device
        get_current_stream=lambda device: 0,
    )

    def compile_without_launching(function, grid_size, arguments, options):
        binaries_by_name[function.__name__] = function.warmup(*arguments, grid=(1,), **options)

    monkeypatch.setattr(triton.runtime.driver, "_active", mock_driver)
    monkeypatch.setattr(kernel, "submit_kernel", compile_without_launching)
    with use_backend("triton"):
        yield binaries_by_name


def count_spill_bytes(binary, output_directory):
    """Assembles the kernel with ptxas, and returns the total bytes of its spill stores and spill loads."""
    ptx = binary.asm["ptx"]
    (output_directory / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(binary.metadata.target.arch).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    if not binary.metadata.enable_fp_fusion:
        command.append("--fmad=false")
    report = subprocess.run(command, cwd=output_directory, capture_output=True, text=True, check=True).stderr
    register_count = re.search(r"Used (\d+) registers", report)[1]
    spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill", report)))
    print(f"{binary.name} on {target}: {register_count} registers, {spill_bytes} bytes spilled")
    return spill_bytes


def check_binary(binary, output_directory, max_spill_bytes=MAX_SPILL_BYTES):
    """Asserts that the kernel divides exactly, multiplies offsets only in 64 bits, and spills little."""
    assert "div.full" not in binary.asm["ptx"]  # Triton's approximate division
    assert not re.search(r"arith.muli [^:]+: \S*i32", binary.asm["ttir"])
    assert count_spill_bytes(binary, output_directory) <= max_spill_bytes


def run_one_iteration(objective, particles, dim, topologies=TOPOLOGIES, **options):
    lower_bounds = torch.full((dim,), -1.0)
    upper_bounds = torch.full((dim,), 1.0)
    controller = Controller([TOPOLOGIES[name] for name in topologies])
    settings = create_settings(particles, 5, **options)
    engine = create_engine(settings, lower_bounds, upper_bounds, controller)
    run_engine(engine, objective, 1)


@pytest.mark.parametrize(
    ("arch", "task_name", "hidden", "dtype"),
    [
        (80, "pendulum_swingup", 8, torch.float32),
        (90, "pendulum_swingup", 8, torch.float32),
        (90, "pendulum_swingup", 32, torch.float32),
        (80, "pendulum_swingup", 16, torch.float64),
        (90, "Acrobot-v1", 8, torch.float32),
    ],
    ids=str,
)
def test_rollout_stays_in_registers(binaries, task_name, hidden, dtype, tmp_path):
    # By default, Triton would specialize arguments that equal 1 as constants.
    task = PolicyTask(task_name, hidden, episodes=1, steps=1)
    task(torch.zeros(1, task.dim, dtype=dtype))
    binary = binaries["rollout"]
    check_binary(binary, tmp_path, max_spill_bytes=8)  # ptxas may spill one register to use at most 128
    assert binary.metadata.shared == 0
    assert "%episodes_per_policy: i64" in binary.asm["ttir"]


@pytest.mark.parametrize("arch", [90])
@pytest.mark.parametrize(
    ("hidden", "dtype", "warp_count", "max_barriers"),
    [
        ((32,), torch.float64, 1, 0),
        ((32, 32), torch.float32, 1, 1),
        ((64, 64), torch.float32, 2, 5),
        ((128, 128), torch.float32, 4, 5),
    ],
    ids=str,
)
def test_tiles_stay_in_registers(binaries, hidden, dtype, warp_count, max_barriers, tmp_path):
    task = PolicyTask("Pendulum-v1", hidden)
    task(torch.zeros(1, task.dim, dtype=dtype))
    binary = binaries["tiled_rollout"]
    check_binary(binary, tmp_path, max_spill_bytes=0)
    ptx = binary.asm["ptx"]
    assert binary.metadata.num_warps == warp_count
    assert binary.metadata.shared <= 4 * max(hidden)  # one layer's values
    assert ptx.count("bar.sync") <= max_barriers
    assert ptx.count("shfl.sync") <= MAX_TILE_SHUFFLES


@pytest.mark.parametrize("arch", [90])
def test_tile_products_are_not_contracted(binaries):
    """A contracted product could give the threads of a rollout different outputs."""
    task = PolicyTask("CartPole-v1", (24, 12), activation="relu")
    task(torch.zeros(1, task.dim, dtype=torch.float64))
    ttir = binaries["tiled_rollout"].asm["ttir"]
    assert len(re.findall(r"__nv_dmul_rn.*-> tensor<\d+x\d+x\d+xf64>", ttir)) == 3  # one for each layer
    assert not re.search(r"arith.mulf .* tensor<\d+x\d+x\d+x", ttir)


@pytest.mark.parametrize("arch", [90])
def test_stepwise_kernels_compile(binaries, tmp_path):
    task = PolicyTask("Pendulum-v1", (256, 256))
    episode_ids = torch.zeros(1, 1, dtype=torch.int32)
    task.rollout.run_episodes(torch.zeros(1, task.dim, dtype=torch.float64), episode_ids, 1)
    layer_kernels = {"hidden_layer4", "hidden_layer128", "output_layer128"}
    assert set(binaries) == {"start_episodes", "step_episodes", *layer_kernels}
    for binary in binaries.values():
        check_binary(binary, tmp_path, max_spill_bytes=0)


@pytest.mark.parametrize("arch", [90])
def test_rollout_with_observation_sums_stays_in_registers(binaries, tmp_path):
    task = PolicyTask("Pendulum-v1")
    task.rollout.run_episodes(torch.zeros(1, task.dim), torch.zeros(1, 1, dtype=torch.int32), 1)
    check_binary(binaries["rollout"], tmp_path, max_spill_bytes=0)


@pytest.mark.parametrize("arch", [90])
def test_large_reductions_compile(binaries, tmp_path):
    def compute_statistics(weights, points):
        return weights @ points / weights.sum()

    inputs = Array((5000,), torch.float64, name="weights"), Array((5000, 41), torch.float64, name="points")
    output = Array((41,), torch.float64, name="output")
    program = schedule_loops({output: trace_function(compute_statistics, *inputs)}, 5000)
    tensors = {array.name: torch.zeros(array.shape, dtype=array.dtype) for array in (*inputs, output)}

    driver.run_once(program, 5000, tensors)

    assert len(binaries) == 2  # the distributed product, and the rest
    for binary in binaries.values():
        check_binary(binary, tmp_path, max_spill_bytes=0)


@pytest.mark.parametrize(("arch", "dtype"), [(80, torch.float32), (90, torch.float64)], ids=str)
def test_formula_compiles_into_one_kernel(binaries, dtype, tmp_path):
    functions.ackley.shifted(2051)(torch.zeros(3, 2051, dtype=dtype))
    assert set(binaries) == {"group0"}
    check_binary(binaries["group0"], tmp_path)


@pytest.mark.parametrize(("arch", "dtype"), [(90, torch.float32), (90, torch.float64)], ids=str)
def test_exactly_rounded_primitives_compile(binaries, dtype, tmp_path):
    def objective(x):
        return (x.log2() + x.log10() + x**-6 + x // 0.1 + x.long() // x.int()).sum(1)

    # Verification also evaluates the points in eager torch, which raises for an integer divisor of 0.
    fuse(objective)(torch.ones(3, 5, dtype=dtype))
    check_binary(binaries["group0"], tmp_path)


@pytest.mark.parametrize("arch", [90])
def test_user_products_are_not_contracted_under_fp_fusion(binaries, monkeypatch):
    get_default_options = kernel.KernelLaunch.options.fget

    def get_rollout_options(launch):
        """Enables contraction, as the launch of a rollout does."""
        return get_default_options(dataclasses.replace(launch, contract=True))

    monkeypatch.setattr(kernel.KernelLaunch, "options", property(get_rollout_options))
    fuse(lambda x: 0.7 * 0.7 - x[:, 0] * x[:, 0])(torch.zeros(3, 1, dtype=torch.float64))
    binary = binaries["group0"]
    assert binary.metadata.enable_fp_fusion
    assert "mul.rn.f64" in binary.asm["ptx"]
    opcodes = re.findall(r"^\s+(\w+)\.", binary.asm["ptx"], re.MULTILINE)
    assert "fma" not in opcodes


@pytest.mark.parametrize(
    ("arch", "objective", "options"),
    [
        (
            80,
            functions.rosenbrock.rotated(7),
            {"dtype": torch.float64, "coefficients": Coefficients(share=0.5)},
        ),
        (90, functions.rastrigin, {"dtype": torch.float32}),
    ],
    ids=["80", "90"],
)
def test_small_swarm_compiles_into_one_kernel(binaries, objective, options, tmp_path):
    run_one_iteration(objective, particles=20, dim=7, **options)
    assert set(binaries) == {"run_iterations"}
    binary = binaries["run_iterations"]
    check_binary(binary, tmp_path)
    # A non-coherent load may miss the launch's own stores. Rastrigin's sine uses one for a constant table.
    if objective is not functions.rastrigin:
        assert "ld.global.nc" not in binary.asm["ptx"]


@pytest.mark.parametrize(("arch", "dtype"), [(80, torch.float64), (90, torch.float32)], ids=str)
def test_large_swarm_compiles_into_one_kernel_per_group(binaries, dtype, tmp_path):
    run_one_iteration(functions.sphere, particles=1031, dim=2052, dtype=dtype)
    assert len(binaries) == 5
    for binary in binaries.values():
        check_binary(binary, tmp_path)


@pytest.mark.parametrize("arch", [80, 90])
def test_large_swarm_uses_16_byte_stores(binaries, tmp_path):
    run_one_iteration(functions.rastrigin, 1000, 100, ["global"], dtype=torch.float32, walls="probe")
    check_binary(binaries["group0"], tmp_path)
    assert "st.global.v4" in binaries["group0"].asm["ptx"]


def test_cpu_tensors_are_rejected_outside_the_interpreter():
    with use_backend("triton"), pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        functions.sphere(torch.zeros(3))


@pytest.mark.parametrize("arch", [90])
def test_kernels_compile_concurrently_and_omit_unused_parameters(binaries, monkeypatch):
    compiling_threads = set()
    argument_counts = []

    def compile_and_record(launch):
        launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)
        compiling_threads.add(threading.current_thread())
        argument_counts.append(len(launch.arguments))

    monkeypatch.setattr(kernel, "_compile_kernel", compile_and_record)
    monkeypatch.setattr(kernel, "_needs_compilation", lambda launch: True)
    run_one_iteration(functions.rastrigin, 1000, 100, ["global"], dtype=torch.float32, walls="probe")
    assert len(argument_counts) == len(binaries) == 3
    assert threading.main_thread() not in compiling_threads
    assert 2 * min(argument_counts) < max(argument_counts)


@pytest.mark.parametrize("arch", [90])
def test_policy_search_compiles(binaries):
    task = PolicyTask("Pendulum-v1", 8)
    Swarm(task, max_steps=2_000_000, dtype="float32").run(task, 1)
    assert "rollout" in binaries
    assert len(binaries) > 1
    assert not any("div.full" in binary.asm["ptx"] for binary in binaries.values())


@pytest.mark.parametrize("arch", [90])
def test_spot_fit_stays_in_registers(binaries, tmp_path):
    case = CASES["spot"]
    pixels = torch.from_numpy(case.xdata)
    model = CurveModel(functools.partial(case.model, torch), names=None, is_numpy=False, xdata=pixels)
    rows = torch.zeros(1, case.sample_count, dtype=torch.float64)
    traced = trace_model(model, Loss("linear"), len(case.bounds), Observations(rows, None, ()))
    tasks = rows.new_zeros(1, get_layout(len(case.bounds)).get_width(Task))
    FitKernel(traced, rows.device)(rows, tasks, torch.zeros(1, dtype=torch.int64))
    check_binary(binaries["local_fits"], tmp_path)
    assert binaries["local_fits"].metadata.shared == 0
