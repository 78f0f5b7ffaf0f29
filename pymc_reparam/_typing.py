"""Type aliases that every layer shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Tensor = Any
type Seed = int | np.random.Generator | np.random.SeedSequence | None
