"""The counts from which the server finds the bin edges of trees; see `protocol/bins.py`."""

from clients.protocol.arrays import Arrays
from clients.protocol.bins import count_on_grid
from clients.protocol.statistic import Reveals, Sample, Statistic


class GridCounts(Statistic):
    """How many people lie in each cell of the grid that the server has `given`."""

    reveals = Reveals.INPUTS
    title = "a fine histogram of each column, over the rows reserved for scaling"

    def add_up(self, rows: Sample) -> Arrays:
        grid = list(rows.host.given["grid counts"].values())
        return {"cells": count_on_grid(rows.inputs[rows.first_rows], rows.schema, grid)}
