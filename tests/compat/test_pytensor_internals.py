import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor.basic import infer_shape_db, infer_static_shape

from pymc_reparam._compat.pytensor import (
    ScanLayout,
    clear_shape_inference_cache,
    get_inner_graph,
    get_numba_function,
    get_scan_layout,
    release_gil,
)


def test_shape_inference_cache_is_cleared():
    infer_static_shape([pt.argmax(pt.vector()) + 1])
    cached_lookup = infer_shape_db.default_query.node_tracker.get_trackers
    assert cached_lookup.cache_info().currsize > 0
    clear_shape_inference_cache()
    assert cached_lookup.cache_info().currsize == 0


def test_numba_function_is_a_dispatcher():
    x = pt.vector()
    function = get_numba_function(pytensor.function([x], [x[::-1]], mode="NUMBA"))
    assert release_gil(function) is function and function.targetoptions["nopython"]
    np.testing.assert_array_equal(function(np.arange(2.0)), [[1, 0]])
    assert function.targetoptions["nogil"]


def test_scan_layout_and_inner_graph():
    states, _ = pytensor.scan(
        lambda x, third_last, last: (x + third_last * last, x),
        sequences=pt.vector(),
        outputs_info=[{"initial": pt.vector(), "taps": [-3, -1]}, None],
        return_updates=False,
    )
    op = states.owner.inputs[0].owner.op
    assert get_scan_layout(op) == ScanLayout(1, ((0, 2),), ((3,),), 0, 1, False)
    assert [len(variables) for variables in get_inner_graph(op)] == [3, 2]
