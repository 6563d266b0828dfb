"""The sums over the reserved rows from which the server scales the columns and sets the bins."""

import numpy as np

from clients import site_table
from clients.data import cell_rule
from clients.protocol import cells
from clients.protocol.arrays import Array, Arrays
from clients.protocol.bins import count_on_grid
from clients.protocol.cells import Counts
from clients.protocol.errors import InputError
from clients.protocol.messages import ColumnSums, SumColumns
from clients.workspace import Workspace

_MOST_DECIMALS = 12


def column_sums(workspace: Workspace, request: SumColumns) -> ColumnSums:
    """Sum the inputs that are numbers, and last the label, over each client's reserved slice."""
    assert workspace.pool
    assert workspace.rows
    site, schema, slices = workspace.site, request.setup.schema, workspace.pool.reserved
    if site.unseen:  # its sums would not be used, so they do not leave
        slices = {client: dealt[:0] for client, dealt in slices.items()}
    elif workspace.pool.dataset.reserves:
        site.check_slice(min(map(len, slices.values())))
    by_client = [_sum_slice(workspace, request, dealt) for dealt in slices.values()]
    sums = {name: np.array([own[name] for own in by_client]) for name in by_client[0]}

    on_grid = np.zeros(0)
    if request.grid is not None:  # a group's first row stands for it, so that people are counted
        dealt = [slices[client] for client in slices if client in (request.clients or slices)]
        first_rows = np.concatenate([workspace.pool.test[:0], *dealt])
        on_grid = count_on_grid(workspace.rows.x[first_rows], schema, request.grid)
    described = site_table.describe(workspace) if request.describes else ()
    return ColumnSums(tuple(slices), sums, on_grid, described)


def _sum_slice(workspace: Workspace, request: SumColumns, dealt: Array) -> Arrays:
    assert workspace.rows
    schema, rows = request.setup.schema, workspace.rows.members(dealt)
    x, y, whose = workspace.rows.x[rows], workspace.rows.y[rows], workspace.whose(rows)
    label = np.zeros(len(y)) if schema.classes else y
    if schema.columns:
        values = np.column_stack([x[:, schema.number_inputs], label]).astype(np.float64)
    else:  # images are summed by channel, and each pixel counts as a row
        pixels = x.reshape(-1, x.shape[-1]).astype(np.float64)
        values, whose = np.column_stack([pixels, np.resize(label, len(pixels))]), None
    counts, magnitudes = cell_rule.count_values(values, whose), _magnitudes(values)
    if request.masking:
        counts[cells.UNUSUAL] = cell_rule.blurred(counts[cells.UNUSUAL], request.least, values)
    moments = _moments(values)
    if request.summed is not None:
        moments[:, np.isin(range(values.shape[1]), request.summed, invert=True)] = 0

    classes = np.arange(len(schema.classes) if request.counts_classes else 0)
    is_class = (y[:, None] == classes).astype(float)
    if least := workspace.least_alone(request.masking):
        is_kept_back = Counts(*counts).single_out(least)
        moments[:, is_kept_back] = counts[:] = 0
        of_classes = Counts(*cell_rule.count_values(is_class, workspace.whose(rows)))
        if cells.is_small(of_classes.non_zero, least).any():
            raise InputError(
                f"Among the rows reserved for scaling, a class has fewer than min-count={least}, "
                "and class-weight would give them away. Set secure-sums=true, or do without it."
            )
    return {
        "moments": moments,
        "counts": counts,
        "magnitudes": magnitudes,
        "classes": is_class.sum(axis=0),
    }


def _moments(x: Array) -> Array:
    """Return [3, columns]: the values' count, their sum, and their scatter about their mean."""
    count, total = (~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)
    return np.array([count, total, np.nansum((x - total / np.maximum(count, 1)) ** 2, axis=0)])


def _magnitudes(x: Array) -> Array:
    """Return [3, columns]: whether any value is not 0, their power of ten, and their decimals."""
    sizes = np.nan_to_num(np.abs(x))
    count = np.count_nonzero(sizes, axis=0)
    means = np.where(count, sizes.sum(axis=0) / np.maximum(count, 1), 1)
    decimals = np.zeros(x.shape[1])
    for tried in range(_MOST_DECIMALS):
        open_ = sizes[:, decimals == tried]
        is_exact = np.isclose(open_.round(tried), open_, rtol=2e-7, atol=0)  # as float32 allows
        decimals[decimals == tried] += ~is_exact.all(axis=0)
    return np.array([count > 0, np.log10(means).round(), decimals])
