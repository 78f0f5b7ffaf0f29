"""numba's low-level extension API."""

from typing import Any

from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def borrow_arrays(typing_context: Any, arrays: Any) -> Any:
    """Views of a tuple of arrays, which the caller must keep alive.

    They have no reference counts, whose atomic updates take half the time of a small density.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        views = []
        for array_type, array in zip(arrays, cgutils.unpack_tuple(builder, arguments[0])):
            view = context.make_array(array_type)(context, builder, array)
            view.meminfo = cgutils.get_null_value(view.meminfo.type)
            views.append(view._getvalue())
        return context.make_tuple(builder, arrays, views)

    return arrays(arrays), generate_code
