"""The user's problem: its objective, constraints and data, and their evaluation at a swarm's positions.

problem             `Problem`, and `build_problem`, which validates the arguments
constraints         every form of constraint, as matrices of inequalities and equalities
gradients           validates `jac`, and builds the function that gives the objective's gradient
gradient_functions  wraps each form of `jac`, and differentiates by autograd
jacobians           forward differences of constraints, and the chain rule for encoded variables
derivative_evaluator  evaluates the derivatives that the engine requests
equality_projection moves a noisy search's points onto its nonlinear equalities
data                the rows of `data`, one for each run
evaluator           `ProblemEvaluator`, which the engine calls with each iteration's positions
policy_evaluation   plays a policy search's new episodes, and selects its compiled rollouts
batch               a batch of points with their data, and the selection of the active rows
function_adapter    calls a user's function with tensors or arrays, and with a batch or one point
host_evaluation     calls an objective for the engine's host loop, once its convention is known
input_detection     infers `numpy` and `vectorized` from the first call
conversion          converts return values to tensors of the expected shape
decoding_program    compiles a fused objective together with the decoding of its points
compiled_rollouts   runs a policy search's rollouts between the engine's compiled steps
execution           the options `workers`, `timeout`, `on_error` and `actors`
supervision         evaluates a problem point by point under those options
scheduler           dispatches calls to worker processes, and replaces a worker that hangs or exits
worker_calls        the code that runs in a worker process
ray_actors          Ray actors as workers
failures            counts the calls that failed and were skipped
"""
