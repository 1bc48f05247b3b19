"""The operators that random compositions draw from. Each maps tensors [rows, ...] to a tensor [rows, ...]."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Operator(NamedTuple):
    name: str
    function: Callable  # of (x, y, rng), where y has the shape of x
    is_exact: bool = False
    is_elementwise: bool = False


def _pick_number(rng):
    return rng.choice([0, 1, 2, 3, -1, -2, 7, 49, 0.1, 0.5, -0.5, 0.7, 2.0, 2.5, True])


def _pick_axis(x, rng):
    return rng.randrange(1, x.ndim) - rng.choice([0, x.ndim])


def _pick_indices(length, count, rng):
    return torch.tensor([rng.randrange(length) for _ in range(count)])


def _make_weights(x, rng, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32))).to(x.dtype)


def _call_unary(function):
    return lambda x, y, rng: function(x)


def _call_binary(function):
    def call(x, y, rng):
        number = _pick_number(rng)
        return function(*rng.choice([(x, y), (x, y), (x, y[..., :1]), (x, number), (number, x)]))

    return call


def _call_in_place(name):
    return lambda x, y, rng: getattr(x.clone(), name)(rng.choice([y, _pick_number(rng)]))


def _call_along_axis(function, **option_choices):
    def call(x, y, rng):
        options = {name: rng.choice(choices) for name, choices in option_choices.items()}
        result = function(x, dim=_pick_axis(x, rng), **options)
        return rng.choice(result) if isinstance(result, tuple) else result

    return call


def _call_layer(build_layer, ndim):
    """`build_layer` takes the input's shape, which has `ndim` axes."""

    def call(x, y, rng):
        x = x.reshape(len(x), *rng.choice([(1,), x.shape[1:2]]), *[1] * (ndim - 3), -1) if ndim > 2 else x
        x = x.flatten(1) if ndim == 2 else x
        layer = _get_layer(build_layer, x.shape, x.dtype)
        result = layer(x)
        return result[0] if isinstance(result, tuple) else result

    return call


_layers = {}


def _get_layer(build_layer, shape, dtype):
    """Cached, as a trace rejects the random draws of an initialization. Eager torch always runs first."""
    key = build_layer, shape[1:], dtype
    if key not in _layers:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            _layers[key] = build_layer(shape).to(dtype).eval().requires_grad_(False)
    return _layers[key]


def _build_matrix(x, rng):
    """A well-conditioned, positive definite matrix for each row."""
    size = rng.choice([1, 2, 3])
    factor = x.flatten(1)[:, : size * size].nan_to_num().clamp(-1, 1).reshape(len(x), size, size)
    return factor @ factor.mT + torch.eye(size, dtype=x.dtype)


def _assign_slice(x, y, rng):
    result = x.clone()
    key = slice(rng.randrange(x.shape[1]), None, rng.choice([1, 2]))
    result[:, key] = rng.choice([y[:, key], y[:, :1], _pick_number(rng)])
    return result


def _assign_masked(x, y, rng):
    result = x.clone()
    result[y > 0] = _pick_number(rng)
    return result


def _update_view(x, y, rng):
    result = x.clone()
    result.transpose(1, -1)[:, 0].add_(y.transpose(1, -1)[:, -1])
    return result


def _accumulate(x, y, rng):
    total = torch.zeros(x.shape, dtype=x.dtype)
    total += x
    total[:, -1] *= y[:, 0]
    return total


_EXACT_UNARY = """abs neg floor ceil round trunc frac sign sgn square reciprocal relu isnan isinf isfinite
isposinf isneginf signbit logical_not bitwise_not nan_to_num zeros_like ones_like deg2rad rad2deg"""
_UNARY = """sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh
acosh atanh sigmoid logit erf erfc erfinv sinc lgamma digamma angle"""
_SPECIAL = "entr erfcx expit i0 i0e i1 log_ndtr ndtr ndtri bessel_j0 spherical_bessel_j0"
_ACTIVATIONS = """relu6 elu selu celu leaky_relu gelu silu mish softplus softsign softshrink hardshrink
tanhshrink hardtanh hardsigmoid hardswish logsigmoid"""
_EXACT_OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne"
_EXACT_BINARY = """maximum minimum fmax fmin fmod copysign heaviside logical_and logical_or logical_xor
clamp_min clamp_max isclose nextafter gcd"""
_BINARY = "pow float_power atan2 hypot logaddexp logaddexp2 xlogy ldexp"
_IN_PLACE = "add_ sub_ mul_ div_ floor_divide_ remainder_ clamp_min_ copy_ fill_ lt_ bitwise_and_"
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits"
_EXACT_REDUCTIONS = "amax amin max min argmax argmin any all aminmax"
_REDUCTIONS = "sum prod mean nansum nanmean std var var_mean std_mean logsumexp"
_SCANS = "cumsum cumprod logcumsumexp cummax softmax log_softmax diff count_nonzero trapezoid"

_EXACT = {
    "div_trunc": _call_binary(lambda x, y: torch.div(x, y, rounding_mode="trunc")),
    "where": lambda x, y, rng: torch.where(x > y, x, rng.choice([y, _pick_number(rng)])),
    "clamp": lambda x, y, rng: x.clamp(_pick_number(rng), _pick_number(rng)),
    "masked_fill": lambda x, y, rng: x.masked_fill(y > 0, _pick_number(rng)),
    "multiply_subtract": lambda x, y, rng: x * x - y * y,
    "round_decimals": lambda x, y, rng: x.round(decimals=rng.choice([-1, 0, 1, 2])),
    "to_real": lambda x, y, rng: x.to(rng.choice([torch.float32, torch.float64, torch.bool])),
    # Converting a real outside the integer's range is undefined in torch.
    "to_integer": lambda x, y, rng: (
        x.nan_to_num().clamp(-1e9, 1e9).to(rng.choice([torch.int32, torch.int64]))
    ),
    "transpose": lambda x, y, rng: x.transpose(1, -1),
    "flatten": lambda x, y, rng: x.flatten(1),
    "unflatten": lambda x, y, rng: x.reshape(len(x), rng.choice([1, 2, 3]), -1),
    "slice": lambda x, y, rng: x[..., rng.randrange(x.shape[-1]) :: rng.choice([1, 2, 3])],
    "select": lambda x, y, rng: x.select(_pick_axis(x, rng), rng.choice([0, -1])),
    "expand": lambda x, y, rng: x[..., None].expand(*x.shape, rng.choice([2, 3])),
    "unfold": lambda x, y, rng: x.unfold(_pick_axis(x, rng), 2, rng.choice([1, 2])),
    "diagonal": lambda x, y, rng: x.diagonal(rng.choice([-1, 0, 1]), 1, 2),
    "diag_embed": lambda x, y, rng: x.diag_embed(),
    "triu": lambda x, y, rng: x[:, None].triu(rng.choice([-1, 0, 1])),
    "chunk": lambda x, y, rng: rng.choice(x.chunk(2, _pick_axis(x, rng))),
    "cat": lambda x, y, rng: torch.cat([x, y, x], _pick_axis(x, rng)),
    "stack": lambda x, y, rng: torch.stack([x, y], _pick_axis(x, rng)),
    "flip": lambda x, y, rng: x.flip(_pick_axis(x, rng)),
    "roll": lambda x, y, rng: x.roll(rng.randrange(-3, 4), _pick_axis(x, rng)),
    "tile": lambda x, y, rng: x.tile(2),
    "repeat_interleave": lambda x, y, rng: x.repeat_interleave(2, _pick_axis(x, rng)),
    "pad": lambda x, y, rng: F.pad(x, (1, 1), rng.choice(["constant", "reflect", "replicate", "circular"])),
    "index": lambda x, y, rng: x[..., _pick_indices(x.shape[-1], rng.choice([1, 3]), rng)],
    "gather": lambda x, y, rng: x.gather(-1, y.argsort(dim=-1, stable=True)),
    "scatter": lambda x, y, rng: x.scatter(-1, y.argmax(-1, keepdim=True), 1),
    "one_hot": lambda x, y, rng: F.one_hot(x.argmax(-1), x.shape[-1]),
    "bucketize": lambda x, y, rng: torch.bucketize(x, torch.tensor([-1.0, 0, 2]), right=rng.random() < 0.5),
    "sort": _call_along_axis(torch.sort, descending=[False, True], stable=[True]),
    "topk": lambda x, y, rng: x.topk(2, _pick_axis(x, rng), rng.random() < 0.5).values,
    "median": lambda x, y, rng: x.median(_pick_axis(x, rng)).values,
    "assign_slice": _assign_slice,
    "assign_masked": _assign_masked,
    "update_view": _update_view,
    "accumulate": _accumulate,
}
_ROUNDED = {
    "integer_power": lambda x, y, rng: x ** rng.randrange(-7, 17),
    "lerp": lambda x, y, rng: x.lerp(y, rng.choice([0.0, 0.3, 1.0])),
    "addcmul": lambda x, y, rng: x.addcmul(x, y, value=2),
    "matmul": lambda x, y, rng: x @ _make_weights(x, rng, x.shape[-1], rng.choice([1, 3, 17])),
    "bmm": lambda x, y, rng: x[:, None] @ y[:, None].mT,
    "einsum": lambda x, y, rng: torch.einsum("n...i,n...j->n...ij", x, y),
    "vecdot": lambda x, y, rng: torch.linalg.vecdot(x, y),
    "cross": lambda x, y, rng: torch.linalg.cross(x[..., :3], y[..., :3]),
    "vector_norm": _call_along_axis(torch.linalg.vector_norm, ord=[0, 1, 2, 3, torch.inf, -torch.inf]),
    "normalize": _call_along_axis(F.normalize),
    "glu": _call_along_axis(F.glu),
    "cosine_similarity": lambda x, y, rng: F.cosine_similarity(x, y, _pick_axis(x, rng)),
    "pairwise_distance": lambda x, y, rng: F.pairwise_distance(x, y),
    "cdist": lambda x, y, rng: torch.cdist(x[:, None], y[:, None]),
    "cross_entropy": lambda x, y, rng: F.cross_entropy(x, y.argmax(1), reduction="none"),
    "solve": lambda x, y, rng: torch.linalg.solve(matrix := _build_matrix(x, rng), matrix[..., 0] + 1),
    **{
        name: lambda x, y, rng, name=name: getattr(torch.linalg, name)(_build_matrix(x, rng))
        for name in ("inv", "det", "cholesky", "matrix_norm", "eigvalsh", "matrix_exp")
    },
}
# By name: a function from the input's shape to the layer, and the input's number of axes.
_LAYERS = {
    "Linear": (lambda shape: nn.Linear(shape[-1], 5), 2),
    "PReLU": (lambda shape: nn.PReLU(shape[1]), 3),
    "Dropout": (lambda shape: nn.Dropout(), 2),
    "BatchNorm1d": (lambda shape: nn.BatchNorm1d(shape[1]), 2),
    "BatchNorm2d": (lambda shape: nn.BatchNorm2d(shape[1]), 4),
    "InstanceNorm1d": (lambda shape: nn.InstanceNorm1d(shape[1], eps=0.1), 3),
    "GroupNorm": (lambda shape: nn.GroupNorm(1, shape[1], eps=0.1), 3),
    "LayerNorm": (lambda shape: nn.LayerNorm(shape[-1], eps=0.1), 3),
    "RMSNorm": (lambda shape: nn.RMSNorm(shape[-1]), 3),
    "LocalResponseNorm": (lambda shape: nn.LocalResponseNorm(2), 3),
    "Conv1d": (lambda shape: nn.Conv1d(shape[1], 2, 2), 3),
    "Conv2d": (lambda shape: nn.Conv2d(shape[1], 2, 1), 4),
    "MaxPool1d": (lambda shape: nn.MaxPool1d(2), 3),
    "AvgPool1d": (lambda shape: nn.AvgPool1d(2), 3),
    "AdaptiveAvgPool1d": (lambda shape: nn.AdaptiveAvgPool1d(2), 3),
    "Upsample": (lambda shape: nn.Upsample(scale_factor=2), 3),
    "UpsampleLinear": (lambda shape: nn.Upsample(size=5, mode="linear"), 3),
    "UpsampleBilinear": (lambda shape: nn.Upsample(scale_factor=2, mode="bilinear"), 4),
    "Unfold": (lambda shape: nn.Unfold((1, 2)), 4),
    "RNNCell": (lambda shape: nn.RNNCell(shape[-1], 3), 2),
    "GRUCell": (lambda shape: nn.GRUCell(shape[-1], 3), 2),
    "LSTMCell": (lambda shape: nn.LSTMCell(shape[-1], 3), 2),
    "GRU": (lambda shape: nn.GRU(shape[-1], 2, batch_first=True), 3),
    "Transformer": (lambda shape: nn.TransformerEncoderLayer(shape[-1], 1, 4, batch_first=True), 3),
}


def _list_operators():
    for module, names, call, is_exact in [
        (torch, _EXACT_UNARY, _call_unary, True),
        (torch, _UNARY, _call_unary, False),
        (torch.special, _SPECIAL, _call_unary, False),
        (F, _ACTIVATIONS, _call_unary, False),
        (operator, _EXACT_OPERATORS, _call_binary, True),
        (torch, _EXACT_BINARY, _call_binary, True),
        (torch, _BINARY, _call_binary, False),
    ]:
        for name in names.split():
            yield Operator(name, call(getattr(module, name)), is_exact, is_elementwise=True)
    for name in _IN_PLACE.split():
        yield Operator(name, _call_in_place(name), is_exact=True)
    for name in _LOSSES.split():
        yield Operator(name, lambda x, y, rng, name=name: getattr(F, name)(x, y, reduction="none"))
    for names, is_exact in [(_EXACT_REDUCTIONS, True), (_REDUCTIONS, False)]:
        for name in names.split():
            yield Operator(name, _call_along_axis(getattr(torch, name), keepdim=[False, True]), is_exact)
    for name in _SCANS.split():
        yield Operator(name, _call_along_axis(getattr(torch, name)))
    for table, is_exact in [(_EXACT, True), (_ROUNDED, False)]:
        for name, function in table.items():
            yield Operator(name, function, is_exact)
    for name, (build_layer, ndim) in _LAYERS.items():
        yield Operator(name, _call_layer(build_layer, ndim))


OPERATORS = list(_list_operators())
