"""Private interfaces of PyTensor. Each is covered by tests/compat/test_pytensor_internals.py."""

from dataclasses import dataclass
from typing import Any

from pytensor.tensor.basic import infer_shape_db

from pymc_reparam._typing import Tensor


def clear_shape_inference_cache() -> None:
    """Release the Ops that shape inference has cached, which can reference a model's graph."""
    pending = [infer_shape_db.default_query]
    while pending:
        rewriter = pending.pop()
        if hasattr(rewriter, "node_tracker"):
            rewriter.node_tracker.get_trackers.cache_clear()
            for kind in ("global", "final", "cleanup"):
                pending.extend(getattr(rewriter, f"{kind}_rewriters"))


def get_numba_function(function: Any) -> Any:
    """Return the numba dispatcher behind a function that was compiled in NUMBA mode."""
    return function.vm.jit_fn


def release_gil(dispatcher: Any) -> Any:
    """Make a numba function that has not been called yet run without the interpreter lock."""
    dispatcher.targetoptions["nogil"] = True
    return dispatcher


def get_inner_graph(op: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs and outputs of the inner graph of a `Scan` or an `OpFromGraph`."""
    return list(op.inner_inputs), list(op.inner_outputs)


@dataclass(frozen=True)
class ScanLayout:
    """The argument order of a `Scan`.

    The outer inputs are the step count, the sequences, one buffer per recurrent state, the
    untraced states, one length per collected output, and the non-sequences. The outputs are the
    buffers, the collected outputs and the untraced states.
    """

    sequence_count: int
    read_offsets: tuple[tuple[int, ...], ...]
    """For each buffer, the positions that step 0 reads."""
    write_offsets: tuple[tuple[int, ...], ...]
    """For each buffer, the positions that step 0 writes."""
    untraced_count: int
    collected_count: int
    has_stop_condition: bool


def get_scan_layout(op: Any) -> ScanLayout:
    """Read the argument order of a `Scan` from its `ScanInfo`."""
    info = op.info
    write_taps = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
    return ScanLayout(
        sequence_count=info.n_seqs,
        read_offsets=tuple(tuple(tap - min(taps) for tap in taps) for taps in info.tap_array),
        write_offsets=tuple(
            tuple(tap - min(read) for tap in written)
            for read, written in zip(info.tap_array, write_taps)
        ),
        untraced_count=info.n_untraced_sit_sot,
        collected_count=info.n_nit_sot,
        has_stop_condition=info.as_while,
    )
