"""PyMC still reads `rvs_to_initial_values` in a frame that holds the converted ``initvals``."""

import pymc as pm
from pymc.initial_point import make_initial_point_fn

from pymc_reparam._compat.initial_values import get_pending_initial_values


class RecordingModel(pm.Model):
    @property
    def rvs_to_initial_values(self):
        self.recorded.append(get_pending_initial_values())
        return self.strategies

    @rvs_to_initial_values.setter
    def rvs_to_initial_values(self, strategies):
        self.strategies, self.recorded = strategies, []


def test_pending_values_are_visible_only_while_pymc_processes_them():
    with RecordingModel() as model:
        variable = pm.Normal("x")
    assert model.recorded and not any(model.recorded)
    make_initial_point_fn(model=model, overrides={"x": 2.0})
    assert model.recorded[-1] == {variable: 2.0}
