"""Each batched kernel against PyTensor's own evaluation of the Op, in value and dtype."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pymc.distributions.dist_math import check_parameters
from pytensor import ifelse, sparse
from pytensor.compile import Mode
from pytensor.graph.traversal import applys_between
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from pytensor.tensor.linalg.summary import SLogDet
from pytensor.tensor.reshape import join_dims, split_dims
from pytensor.tensor.shape import Shape_i

from pymc_reparam.families.links import compute_normal_log_cdf
from pymc_reparam.graph.batched import BatchedFunction, evaluate_constants
from pymc_reparam.graph.kernels import create_kernel

REFERENCE_MODE = Mode(linker="py", optimizer=None)
FLOATS = ["float32", "float64"]
NUMBERS = ["int8", "uint8", "int32", "int64", *FLOATS]
POINT_COUNT = 4
INDEX = np.array([2, 0, 0, -1, 1])
SPARSE = scipy.sparse.csr_matrix(np.array([[1.0, 0, 2], [0, 0, 3], [4, 0, 0], [0, 5, 0]]))


def build_scan(function, **options):
    return pytensor.scan(function, return_updates=False, **options)


def make_positive_definite(x):
    return x @ x.mT + 30 * pt.eye(x.shape[-1], dtype=x.dtype)


def make_triangular(x):
    return x / 10 + 9 * pt.eye(x.shape[-1], dtype=x.dtype)


def build_recurrence(series, initial, weight):
    def compute_step(value, second_last, last, weight):
        return pt.tanh(value + weight * last - second_last / 2), value * last

    outputs_info = [{"initial": initial, "taps": [-2, -1]}, None]
    return build_scan(
        compute_step, sequences=series, outputs_info=outputs_info, non_sequences=weight
    )


UNARY = """neg abs sign sqr sqrt exp expm1 log log1p sigmoid softplus tanh cos floor ceil erf erfc
erfcx gammaln psi reciprocal isnan isinf identity"""
BINARY = "add sub mul true_div maximum minimum lt ge eq second arctan2"

# Each case is a graph builder, the shapes of its inputs and the dtypes that they are drawn from.
CASES = {
    **{name: (getattr(pt, name), [(3,)], NUMBERS[:1] + NUMBERS[2:]) for name in UNARY.split()},
    **{name: (getattr(pt, name), [(2, 3), (3,)], NUMBERS) for name in BINARY.split()},
    "short_last_axis": (pt.sub, [(90, 1), (3,)], NUMBERS),
    "short_axes": (pt.mul, [(9, 9), (9, 1)], NUMBERS),
    "variadic": (lambda a, b, c: pt.mul(a, b, c) + pt.add(a, b, c), [(3,), (), (3,)], NUMBERS),
    "log1mexp": (lambda x: pt.log1mexp(-abs(x) / 4), [(5,)], FLOATS),
    "normal_log_cdf": (lambda x: compute_normal_log_cdf(x * 3), [(5,)], ["float64"]),
    "large_softplus": (lambda x: pt.softplus(x * 30), [(5,)], FLOATS),
    "power": (lambda x, y: abs(x) ** abs(y), [(3,), ()], NUMBERS),
    "large_power": (lambda x: (x + np.int32(60_000)) ** np.int64(2), [(3,)], ["int32"]),
    "division": (lambda x, y: [x // (abs(y) + 1), x % (abs(y) + 1)], [(3,), ()], NUMBERS),
    "logic": (lambda x, y: [x & y, x | y, ~x, x + y, x * y], [(3,), (3,)], ["bool"]),
    "cast": (lambda x: [x.astype(dtype) for dtype in ("bool", "int32", "float32")], [()], NUMBERS),
    "switch": (pt.switch, [(3,), (), (2, 3)], ["bool", *NUMBERS]),
    "uniform_switch": (lambda x, y: pt.switch(x < 99, y, x), [(300,), ()], NUMBERS),
    "clip": (pt.clip, [(4,), (), (4,)], NUMBERS),
    "no_ufunc": (lambda x: pt.tri_gamma(abs(x) + 1), [(2, 2)], FLOATS),
    "reductions": (
        lambda x: [x.sum(), x.sum(0), x.prod(1), x.max(1), x.min(), x.all(0), x.any()],
        [(2, 3)],
        ["bool", *NUMBERS],
    ),
    "cumulative": (lambda x: [x.cumsum(1), x.cumprod(0)], [(2, 3)], ["int64", *FLOATS]),
    "sort": (lambda x: [pt.sort(x, 0), pt.argsort(x), pt.argmax(x, 1)], [(2, 3)], NUMBERS),
    "median": (pt.median, [(6,)], FLOATS),
    "special": (
        lambda x: [pt.special.softmax(x, -1), pt.logsumexp(x, 0), pt.special.log_softmax(x, 1)],
        [(2, 3)],
        FLOATS,
    ),
    "log_sum": (
        lambda x, y: [pt.logaddexp(x, y), pt.logaddexp(x - 900, -999), pt.logsumexp(300 * x, -1)],
        [(2, 3), (2, 3)],
        FLOATS,
    ),
    "check": (lambda x, y: check_parameters(x, y > -99), [(3,), ()], FLOATS),
    "ifelse": (lambda c, x: ifelse(c > 0, [x, x.sum()], [-x, x.max()]), [(), (3,)], FLOATS),
    "ragged_ifelse": (lambda c, x: ifelse(c > 0, x[x < 99], x[x > 99]).sum(), [(), (3,)], FLOATS),
    "ragged_mask": (lambda x: [x[x < 0].sum(), x[x < 0].shape[0]], [(5,)], FLOATS),
    "shape": (
        lambda x: [x.shape, Shape_i(1)(x), pt.specify_shape(x[:, x.shape[0] :], (2, 1))],
        [(2, 3)],
        NUMBERS,
    ),
    "dimshuffle": (lambda x: [x.dimshuffle(2, "x", 0), x[0, 0, 0][None]], [(2, 1, 3)], NUMBERS),
    "reshape": (
        lambda x: [x.T.reshape((2, -1)), join_dims(x), split_dims(x, (2, 2), axis=1)],
        [(3, 4)],
        NUMBERS,
    ),
    "alloc": (lambda x: pt.alloc(x, 2, 4, 3), [(3,)], NUMBERS),
    "stack": (lambda x, y: pt.stack([x, y]), [(), ()], NUMBERS),
    "join": (lambda x, y: [pt.join(0, x, y), pt.join(1, x, y)], [(2, 3), (2, 3)], NUMBERS),
    "split": (lambda x: pt.split(x, [1, 2], n_splits=2, axis=1), [(2, 3)], NUMBERS),
    "diagonal": (lambda x: [x.diagonal(1), pt.diag(x[0]), pt.tril(x)], [(3, 3)], NUMBERS),
    "slices": (lambda x: [x[1], x[::-1, 2], x[0, :, -1], x[..., 1:]], [(2, 3, 4)], NUMBERS),
    "gather": (
        lambda x: [x[INDEX], x[:, INDEX.astype("int8")], x[INDEX, :, INDEX], x[:, INDEX, INDEX]],
        [(3, 4, 3)],
        NUMBERS,
    ),
    "mask": (lambda x: x[:, np.array([True, False, True])], [(2, 3)], NUMBERS),
    "variable_index": (lambda x, i: [x[i % 3], x[[i % 3, 0]]], [(3,), ()], ["int32", "int64"]),
    "set_slice": (lambda x, y: x[1:, 0].set(y.astype(x.dtype)), [(3, 2), ()], NUMBERS),
    "add_slice": (lambda x, y: x[::2].inc(y.astype(x.dtype)), [(3, 2), (2,)], NUMBERS),
    "scatter": (lambda x, y: x[INDEX].inc(y.astype(x.dtype)), [(3,), (5,)], NUMBERS),
    "scatter_int8": (lambda x, y: x[INDEX.astype("int8")].inc(y), [(300,), (5,)], ["float64"]),
    "scatter_rows": (lambda x, y: x[INDEX, :, INDEX].inc(y), [(3, 2, 3), (2,)], ["float64"]),
    "scatter_set": (lambda x, y: x[:, [2, 0]].set(y.astype(x.dtype)), [(2, 3), (2,)], NUMBERS),
    "dot": (lambda a, b: [a @ b, a @ b[:, 0], a[0] @ b, a[0] @ b[:, 0]], [(4, 3), (3, 2)], NUMBERS),
    "stacked_dot": (lambda a, b: [a @ b, b.mT @ a.mT], [(5, 4, 3), (3, 2)], FLOATS),
    "einsum": (lambda a, b: pt.einsum("ij,kj->ik", a, b), [(4, 3), (2, 3)], FLOATS),
    "sparse_dot": (
        lambda x: [
            sparse.dot(SPARSE, x),
            sparse.dot(x.T, SPARSE.T),
            sparse.dot(SPARSE, x[:, 0]),
            sparse.structured_dot(sparse.as_sparse(SPARSE), x),
        ],
        [(3, 2)],
        ["float64"],
    ),
    "sparse_result": (lambda x: (sparse.as_sparse(SPARSE) * x).toarray(), [()], ["float64"]),
    "stacked_convolution": (pt.signal.convolve1d, [(2, 5), (3,)], ["float64"]),
    "scan": (build_recurrence, [(6,), (2,), ()], ["float64"]),
    "scan_gradient": (
        lambda *inputs: pt.grad(sum(x.sum() for x in build_recurrence(*inputs)), inputs),
        [(6, 2), (2, 2), ()],
        ["float64"],
    ),
    "scan_until": (
        lambda x: build_scan(lambda y: (2 * y, until(y > 9)), outputs_info=abs(x), n_steps=9).sum(),
        [()],
        ["float64"],
    ),
}
for size in (3, 25):
    CASES |= {
        f"factor_{size}": (
            lambda x: [
                pt.linalg.cholesky(make_positive_definite(x)),
                pt.linalg.cholesky(make_positive_definite(x), lower=False),
                pt.linalg.cholesky(-make_positive_definite(x)),
                pt.linalg.inv(make_triangular(x)),
                pt.linalg.det(make_triangular(x)),
                *SLogDet()(make_triangular(x)),
            ],
            [(size, size)],
            FLOATS,
        ),
        f"solve_{size}": (
            lambda a, b: [
                pt.linalg.solve_triangular(make_triangular(a), b, lower=True),
                pt.linalg.solve_triangular(a / 10, b[:, 0], unit_diagonal=True),
                pt.linalg.solve_triangular(make_triangular(a), b.T, lower=True, b_ndim=1),
                pt.linalg.cho_solve((make_triangular(a), False), b),
                pt.linalg.solve(make_triangular(a), b[:, 0]),
                pt.linalg.solve(make_triangular(a), b, assume_a="pos"),
            ],
            [(size, size), (size, 2)],
            FLOATS,
        ),
    }


def draw_values(rng, shape, dtype):
    if dtype == "bool":
        return rng.random(shape) < 0.5
    return rng.uniform(0 if dtype == "uint8" else -4, 4, shape).astype(dtype)


def build_outputs(name, inputs):
    outputs = CASES[name][0](*inputs)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


@pytest.mark.parametrize("name", CASES)
@pytensor.config.change_flags(cxx="")
def test_kernel_matches_pytensor_in_value_and_dtype(name):
    _, shapes, dtypes = CASES[name]
    rng = np.random.default_rng(list(name.encode()))
    for trial in range(min(len(dtypes) * len(shapes) + 1, 6)):
        inputs = [pt.tensor(dtype=str(rng.choice(dtypes)), shape=shape) for shape in shapes]
        outputs = build_outputs(name, inputs)
        # Trial 0 batches every input, trial 1 none, and later trials a random subset.
        batched = rng.random(len(inputs)) < {0: 1, 1: 0}.get(trial, 0.6)
        values = [draw_values(rng, (POINT_COUNT, *var.type.shape), var.dtype) for var in inputs]
        constants = {
            var: pt.constant(x[0]) for var, x, flag in zip(inputs, values, batched) if not flag
        }
        function = BatchedFunction(
            [pt.scalar(), *(var for var in inputs if var not in constants)], outputs, constants
        )
        actual = function(np.zeros(POINT_COUNT), *(x for x, flag in zip(values, batched) if flag))
        reference = pytensor.function(inputs, outputs, REFERENCE_MODE, on_unused_input="ignore")
        is_single = any(var.dtype not in ("float64", "int64", "int32") for var in inputs)
        tolerance = 2e-4 if is_single else 1e-10
        for i in range(POINT_COUNT):
            with np.errstate(all="ignore"):
                expected = reference(*(x[i * flag] for x, flag in zip(values, batched)))
            for var, result, expected_value in zip(outputs, actual, expected, strict=True):
                assert (result.dtype, result.shape[1:]) == (var.dtype, expected_value.shape)
                np.testing.assert_allclose(result[i], expected_value, tolerance, tolerance)


def test_every_registered_kernel_has_a_case():
    covered = set()
    for name, (_, shapes, dtypes) in CASES.items():
        inputs = [pt.tensor(dtype=dtypes[-1], shape=shape) for shape in shapes]
        for node in applys_between(inputs, build_outputs(name, inputs)):
            for op in (node.op, getattr(node.op, "core_op", node.op)):
                covered.add(create_kernel.dispatch(type(op)))
    # Other modules register kernels for their own Ops, and test them there.
    own_modules = [f"pymc_reparam.graph.{x}" for x in ("kernels", "linalg_kernels", "batched")]
    assert {x for x in create_kernel.registry.values() if x.__module__ in own_modules} <= covered


def test_failed_checks_affect_only_their_points():
    x = pt.scalar()
    function = BatchedFunction([x], [check_parameters(x, x > 0), Assert("negative")(x, x > 0)])
    np.testing.assert_array_equal(function(np.array([1.0, -1.0])), [[1, -np.inf], [1, np.nan]])


def test_failed_assertion_on_constants_raises():
    with pytest.raises(AssertionError, match="negative"):
        evaluate_constants(Assert("negative")(pt.constant(1.0), pt.constant(-1) > 0))


def test_singular_matrix_affects_only_its_point():
    x = pt.matrix()
    function = BatchedFunction([x], [pt.linalg.solve(x, np.ones(2))])
    [solutions] = function(np.array([2 * np.eye(2), np.zeros((2, 2))]))
    np.testing.assert_array_equal(solutions, [[0.5, 0.5], [np.nan, np.nan]])


@pytest.mark.parametrize("threads", [1, 2])
def test_blocks_are_joined_in_order(threads):
    x = pt.scalar()
    points = np.arange(100.0)
    [totals] = BatchedFunction([x], [(x * np.ones(5000)).sum()])(points, threads=threads)
    np.testing.assert_array_equal(totals, 5000 * points)


def test_loop_over_points_is_reported():
    x = pt.vector()
    assert BatchedFunction([x], [pt.exp(x).sum()]).is_vectorized
    assert not BatchedFunction([x], [x[x < 0].sum()]).is_vectorized
