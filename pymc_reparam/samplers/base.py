"""The interface of a sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Timer
from typing import TYPE_CHECKING, Protocol

import numpy as np
from rich.console import Console
from rich.progress import Progress

from pymc_reparam._typing import Array

if TYPE_CHECKING:
    from pymc_reparam.samplers.output import SamplerResult
    from pymc_reparam.samplers.target import Target

PROGRESS_DELAY = 1.0
"""The seconds of work after which a progress bar appears."""


@dataclass(frozen=True)
class SamplerConfig:
    draws: int
    tune: int | None
    chains: int
    cores: int
    rng: np.random.Generator
    progressbar: bool
    target_accept: float | None = None
    is_automatic: bool = False
    """The sampler was selected, not requested, so it may decline and should aim for a high ESS."""
    effect_thinning: int | None = 1
    """Group effects are kept for every so many draws; None leaves them out."""
    checks_coverage: bool = False
    """The posterior's tails are unknown, so mass that the proposal misses must be searched for."""

    def get_tune(self, default: int) -> int:
        return default if self.tune is None else self.tune

    def draw_seed(self) -> int:
        return int(self.rng.integers(2**31))


class Sampler(Protocol):
    """A module or an object. It sees a `Target`, and never a formula or a specification."""

    def supports_target(self, target: Target) -> bool:
        """Whether `sampler="auto"` may use this sampler."""

    def sample_chains(self, target: Target, config: SamplerConfig) -> SamplerResult | None:
        """Checked draws. None, only if `config.is_automatic`, means that the warm-up failed."""


def join_walkers(values: Array, chain_count: int, draw_count: int) -> Array:
    """Convert `values` by walker and draw to chains, which join their walkers end to end."""
    return values.reshape(chain_count, -1, *values.shape[2:])[:, :draw_count]


@contextmanager
def show_progress(
    label: str, total: float | None, is_enabled: bool
) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar. A bar without a `total` is erased when it ends."""
    if not is_enabled:
        yield lambda amount: None
        return
    bar = Progress(console=Console(stderr=True), transient=total is None)
    task, timer = bar.add_task(label, total=total), Timer(PROGRESS_DELAY, bar.start)
    timer.start()
    try:
        yield lambda amount: bar.advance(task, amount)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
