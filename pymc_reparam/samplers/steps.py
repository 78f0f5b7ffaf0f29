"""PyMC's own Metropolis and slice samplers, which update one coordinate at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from threading import Lock
from time import process_time
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
from pytensor.graph import graph_replace

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.compilation import compile_cached
from pymc_reparam.samplers.base import SamplerConfig, show_progress
from pymc_reparam.samplers.output import SamplerResult, create_result
from pymc_reparam.samplers.target import Target

STEP_CLASSES = {"metropolis": pm.Metropolis, "slice": pm.Slice}
MIN_PARALLEL_SECONDS = 10.0
"""A shorter run ends before worker processes have imported PyMC and loaded the step."""
_step_lock = Lock()
"""A cached step holds its data and its tuning state, so one thread at a time may use it."""


@dataclass(frozen=True)
class StepSampler:
    name: str

    def supports_target(self, target: Target) -> bool:
        return True

    def __call__(self, point: Tensor, logp: Tensor, data: list[Tensor]) -> tuple[Any, Any, Any]:
        """Compile the step. The sampler is its own compiler, so that its name keys the cache."""
        with pm.Model(model=None) as model:
            free = pm.Flat("point", shape=point.type.shape)
            pm.Potential("logp", graph_replace(logp, {point: free}))
        start = {"point": np.zeros(point.type.shape)}
        step = STEP_CLASSES[self.name](model=model, initial_point=start)
        return step, step.sampling_state, data

    def sample_chains(self, target: Target, config: SamplerConfig) -> SamplerResult:
        density, tune = target.density, config.get_tune(1000)
        (step, initial_state, shared), data = compile_cached(self, *density.build_flat_graph())
        starts, length = target.create_starts(config.chains, config.rng), tune + config.draws
        jobs = [
            (step, initial_state, start, rng, tune, config.draws)
            for start, rng in zip(starts, config.rng.spawn(config.chains))
        ]
        total = config.chains * length
        with _step_lock, show_progress("Sampling", total, config.progressbar) as advance:
            for variable, values in zip(shared, data):
                variable.set_value(values)
            workers = min(config.cores, config.chains)
            if workers > 1 and _time_step(step, starts[0]) * total > MIN_PARALLEL_SECONDS:
                chains = []
                for chain in map_in_processes(_run_chain, jobs, workers):
                    chains.append(chain)
                    advance(length)
            else:
                chains = [_run_chain(*job, advance) for job in jobs]
        points = np.array(chains)
        logp = density(points.reshape(-1, density.size)).reshape(config.chains, -1)
        return create_result(target, points, {"lp": logp}, {"sampler": self.name})


def map_in_processes[T](
    function: Callable[..., T], jobs: list[tuple[Any, ...]], workers: int
) -> Iterator[T]:
    """Unlike PyMC's own workers, joblib's do not rerun a script that has no main guard."""
    import joblib

    # joblib's own pickler fails on the methods that PyMC attaches to a model's variables.
    payloads = (cloudpickle.dumps(partial(function, *job)) for job in jobs)
    parallel = joblib.Parallel(workers, return_as="generator")
    return parallel(joblib.delayed(_call_pickled)(payload) for payload in payloads)


def _call_pickled(payload: bytes) -> Any:
    return cloudpickle.loads(payload)()


def _time_step(step: Any, start: Array) -> float:
    """The CPU seconds of one step, after a first one that compiles."""
    step.step({"point": start})
    start_time = process_time()
    step.step({"point": start})
    return process_time() - start_time


def _run_chain(
    step: Any,
    initial_state: Any,
    start: Array,
    rng: np.random.Generator,
    tune: int,
    draws: int,
    advance: Callable[[float], None] = lambda amount: None,
) -> Array:
    step.sampling_state = initial_state
    step.setup_chain(rng, tune, draws)
    point, points = {"point": start}, np.empty((tune + draws, len(start)))
    for index in range(tune + draws):
        if index == tune:
            step.stop_tuning()
        point, _ = step.step(point)
        points[index] = point["point"]
        if index % 50 == 49:
            advance(50)
    return points[tune:]
