import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.printing import str_for_dist
from pytensor.tensor.random.op import RandomVariable

from pymc_reparam._compat.pymc import (
    get_default_transform,
    register_logprob,
    register_support_point,
    set_dimensions,
    set_print_name,
)
from pymc_reparam.graph.batched import evaluate_constants


def test_registered_functions_are_dispatched_to():
    class ExampleRV(RandomVariable):
        name, signature, dtype = "example", "()->()", "float64"

    register_logprob(ExampleRV)(lambda op, values, *inputs, **_: values[0] * inputs[-1])
    register_support_point(ExampleRV)(lambda op, rv, *inputs: inputs[-1])
    rv = ExampleRV()(3.0, rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]
    assert evaluate_constants(pm.logp(rv, 2.0), support_point(rv)) == [6, 3]


def test_default_transform_maps_onto_the_support():
    assert get_default_transform(pm.Normal.dist()) is None
    dist = pm.Uniform.dist(2, 6)
    midpoint = get_default_transform(dist).backward(pt.constant(0.0), *dist.owner.inputs)
    assert evaluate_constants(midpoint) == [4]


def test_print_name_labels_the_distribution():
    class ExampleRV(RandomVariable):
        name, signature, dtype = "example", "()->()", "float64"

    op = ExampleRV()
    set_print_name(op, "Label")
    rv = op(3.0, rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]
    assert str_for_dist(rv) == "Label(3)"
    assert r"\operatorname{Label}" in str_for_dist(rv, "latex")


def test_dimensions_keep_their_length_variables():
    model, length = pm.Model(), pytensor.shared(2)
    set_dimensions(model, {"arm": ("a", "b")}, {"arm": length})
    assert model.coords == {"arm": ("a", "b")} and model.dim_lengths["arm"] is length
