"""Algebra on small triangular matrices, entry by entry, so that it runs over all levels at once."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from pymc_reparam._typing import Tensor

type TriangularMatrix = list[dict[int, Tensor]]
"""A small lower triangular matrix: for each row, its non-zero entries by column."""


def sum_terms(terms: Sequence[Tensor]) -> Tensor:
    return reduce(add, terms) if terms else 0


def multiply_lower(matrix: TriangularMatrix, vectors: Sequence[Tensor]) -> list[Tensor]:
    return [sum_terms([entry * vectors[j] for j, entry in row.items()]) for row in matrix]


def multiply_transposed(matrix: TriangularMatrix, vectors: Sequence[Tensor]) -> list[Tensor]:
    return [
        sum_terms([row[j] * vectors[i] for i, row in enumerate(matrix) if j in row])
        for j in range(len(matrix))
    ]


def solve_lower(matrix: TriangularMatrix, vectors: Sequence[Tensor]) -> list[Tensor]:
    solved: list[Tensor] = []
    for i, row in enumerate(matrix):
        products = [entry * solved[j] for j, entry in row.items() if j < i]
        solved.append((vectors[i] - sum_terms(products) if products else vectors[i]) / row[i])
    return solved


def solve_transposed(matrix: TriangularMatrix, vectors: Sequence[Tensor]) -> list[Tensor]:
    solved: dict[int, Tensor] = {}
    for j in reversed(range(len(matrix))):
        products = [matrix[i][j] * value for i, value in solved.items()]
        solved[j] = (vectors[j] - sum_terms(products) if products else vectors[j]) / matrix[j][j]
    return [solved[j] for j in range(len(matrix))]


def compute_inner_product(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    return sum_terms([a * b for a, b in zip(left, right)])
