"""Compress rows into fewer, weighted rows that have exactly the same likelihood."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import gammaln

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.family import Family
from pymc_reparam.linalg.gram import compute_gram_factor

_MAX_CELL_FRACTION = 0.75


def compress_rows(rows: Rows, family: Family, gram_factor: Array | None = None) -> Rows:
    """Reduce rows of positive weight to their sufficient statistics, if the family has any."""
    if family.is_quadratic:
        return triangularize_rows(rows, gram_factor)
    return sum_counts(rows) if family.has_additive_counts else rows


def find_unique_rows(arrays: list[Array]) -> tuple[Array, Array]:
    """Return an index of each distinct row of `arrays`, and each row's position in that index."""
    row_count = len(arrays[0])
    columns = [column for array in arrays for column in array.reshape(row_count, -1).T]
    hashes = np.zeros(row_count)
    for column, factor in zip(columns, np.random.default_rng(0).uniform(1, 2, len(columns))):
        hashes += column * factor
    codes, distinct = pd.factorize(hashes, use_na_sentinel=False)
    if len(distinct) == row_count:
        return codes, codes
    representatives = np.empty(len(distinct), int)
    representatives[codes] = np.arange(row_count)
    # The hash can collide, so a row that differs from its representative is not merged.
    is_collision = np.zeros(row_count, bool)
    for column in columns:
        is_collision |= column != column[representatives][codes]
    collisions = np.flatnonzero(is_collision)
    codes[collisions] = len(representatives) + np.arange(len(collisions))
    return np.concatenate([representatives, collisions]), codes


def merge_identical_rows(rows: Rows, cells: Array | None = None) -> Rows:
    """Merge identical rows, adding their weights. Rows with equal `cells` have equal designs."""
    if rows.weights is not None and not (has_weight := rows.weights > 0).all():
        rows = rows.take_rows(has_weight)
        cells = None if cells is None else cells[has_weight]
    keys = replace(rows, weights=None, design=rows.design if cells is None else cells)
    representatives, codes = find_unique_rows(keys.list_arrays())
    if len(representatives) == len(rows):
        return rows
    weights = np.bincount(codes, rows.weights).astype(float)
    return replace(rows.take_rows(representatives), weights=weights)


def sum_counts(rows: Rows) -> Rows:
    """Add up the Poisson counts and exposures of rows that differ in nothing else.

    The likelihood loses a multinomial factor that no parameter changes. A last row restores it:
    with no predictors and a count of zero, its log density is -1 for each unit of weight.
    """
    first_rows, cells = find_unique_rows([rows.design, *rows.levels, *rows.group_designs])
    if len(first_rows) + 1 > _MAX_CELL_FRACTION * len(rows):
        return rows
    weights, offset = rows.get_or_default("weights"), rows.get_or_default("offset")
    totals = np.bincount(cells, weights * rows.outcome)
    largest = np.full(len(totals), -np.inf)
    np.maximum.at(largest, cells, offset)
    log_exposures = largest + np.log(np.bincount(cells, weights * np.exp(offset - largest[cells])))
    log_terms = rows.outcome * (offset - log_exposures[cells]) - gammaln(rows.outcome + 1)
    log_factor = weights @ log_terms + gammaln(totals + 1).sum()
    if not log_factor <= 0:
        return rows
    summed = replace(
        rows.take_rows(first_rows), outcome=totals, offset=log_exposures, weights=None
    ).map_arrays(lambda values: np.concatenate([values, np.zeros_like(values[:1])]))
    return replace(summed, weights=np.append(np.ones(len(totals)), -log_factor))


def triangularize_rows(rows: Rows, gram_factor: Array | None = None) -> Rows:
    """Rotate Gaussian rows so that nearly all of them are zero; rotations keep sums of squares.

    Within a cell of the groupings, the group columns are rotated into a few rows. The remainder
    has no group part, and is reduced to one triangle for all cells together. A last row of zeros
    carries the count that sigma's normalising constant needs.

    `gram_factor` is the triangle of the design and the outcome, if it is already known.
    """
    weights, row_count = rows.get_or_default("weights"), len(rows)
    first_rows, cell_indices = (
        find_unique_rows(list(rows.levels)) if rows.levels else (np.zeros(0, int), np.zeros(0, int))
    )
    effect_count = sum(design.shape[1] for design in rows.group_designs)
    if len(first_rows) * effect_count + rows.design.shape[1] + 2 >= row_count:
        return rows
    columns = [
        *rows.group_designs,
        rows.design,
        (rows.outcome - rows.get_or_default("offset"))[:, None],
    ]
    blocks = []
    if effect_count:
        remainder = np.vstack([block.T for block in columns]) * np.sqrt(weights)
    for k in range(effect_count):
        # Modified Gram-Schmidt, in all cells at once.
        norms = np.sqrt(np.bincount(cell_indices, remainder[k] ** 2))
        direction = remainder[k] / np.where(norms > 0, norms, 1)[cell_indices]
        block = np.zeros((len(first_rows), len(remainder)))
        for j in range(k, len(remainder)):
            block[:, j] = np.bincount(cell_indices, direction * remainder[j])
            remainder[j] -= direction * block[:, j][cell_indices]
        blocks.append(block)
    if effect_count:
        triangle = compute_gram_factor([remainder[effect_count:].T])
    else:
        triangle = (
            compute_gram_factor(columns, rows.weights) if gram_factor is None else gram_factor
        )
    stacked = np.vstack([*blocks, np.pad(triangle, ((0, 1), (effect_count, 0)))])
    widths = np.cumsum([block.shape[1] for block in columns[:-1]])
    *group_designs, design, outcome = np.hsplit(stacked, widths)
    counts = np.append(np.ones(len(stacked) - 1), weights.sum() - len(stacked) + 1)
    levels = [
        np.pad(np.tile(x[first_rows], effect_count), (0, len(triangle) + 1)) for x in rows.levels
    ]
    return Rows(design, outcome[:, 0], None, counts, None, tuple(levels), tuple(group_designs))
