"""A network's normalisation statistics, estimated anew for the global model."""

import numpy as np

from clients.protocol.arrays import Arrays, add_to
from clients.protocol.statistic import Reveals, Sample, Statistic


class Buffers(Statistic):
    """The clients' weighted estimates, each on the rows that the client has trained on."""

    reveals = Reveals.ROWS
    title = "the network's normalisation statistics, as estimated on this site's rows"

    def add_up(self, rows: Sample) -> Arrays:
        sums: Arrays = {}
        for client in np.flatnonzero(rows.sizes).tolist():
            estimate = {"buffers": rows.host.calibrated(client), "clients": np.ones(())}
            add_to(sums, estimate, rows.host.clients.weight[client])
        return sums
