"""Strata: a separate baseline hazard for each level of a column.

The level of a stratum's hazard is an ordinary fixed effect, and so gets the same checks for
collinearity and separation. Its shape is a spline of its own in a Cox model, and a term in the
formula of the shape parameter in a parametric one.
"""

from dataclasses import replace

from pymc_reparam.formula.parser import FormulaTerm, ParsedFormula, Variable
from pymc_reparam.model.request import Request


def add_strata_terms(request: Request) -> Request:
    """Return `request` with the factor of ``strata=`` in the formula of every parameter."""
    if (name := request.response.strata) is None:
        return request
    factor = Variable(
        f"C({name})" if name.isascii() and name.isidentifier() else f"C(`{name}`)", True
    )

    def add_factor(terms: tuple[FormulaTerm, ...]) -> tuple[FormulaTerm, ...]:
        return terms if {(factor,), (Variable(name),)} & set(terms) else (*terms, (factor,))

    formulas = {}
    for parameter in request.response.family.parameters:
        formula = request.formulas.get(parameter, ParsedFormula(Variable(parameter), ((),)))
        formulas[parameter] = replace(formula, terms=add_factor(formula.terms))
    response = replace(request.response, formula_parameters=tuple(formulas))
    return replace(request, response=response, terms=add_factor(request.terms), formulas=formulas)
