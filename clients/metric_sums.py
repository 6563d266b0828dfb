"""A node's sums for a run's metrics, and each client's own figures."""

import numpy as np

from clients.protocol import histograms
from clients.protocol.arrays import Array, Arrays
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.messages import RoundRequest
from clients.protocol.metric import Metric, reads_scores
from clients.protocol.plugins import build
from clients.protocol.run import BY_CLIENT, RowSet
from clients.protocol.scores import ClientScores, Totals, TotalsBySet
from clients.sample import Sample, Scored
from clients.workspace import Workspace


class RunMetrics:
    """Those of the study's metrics that one run's model can give."""

    def __init__(self, workspace: Workspace, request: RoundRequest, number: int) -> None:
        self._run = run = request.runs[number]
        self._given = request.assignments.take(request.assignments.of_run(number))
        self._is_last, self._is_masked = request.round > run.last_scored, bool(request.masking)
        self._targets = request.bin_targets[number] if request.bin_targets else {}
        self.has_small_class = request.has_small_class[number] if request.has_small_class else None
        self._is_alone = bool(workspace.least_alone(request.masking))
        self._least = max(workspace.min_count, FEWEST_PEOPLE)
        self.metrics: dict[str, Metric] = {}
        for name, plugin in request.setup.metrics:
            metric = build(plugin, Metric)
            is_possible = workspace.learner(run).gives_log_odds or not metric.needs_probabilities
            if is_possible and run.metrics != "none":
                self.metrics[name] = metric

    @property
    def keeps_scores_back(self) -> bool:
        """Whether no sum of scores may leave, since the classes are uncounted or one is small."""
        is_cleared = self._is_last and self.has_small_class is False
        return self._is_masked and not is_cleared and any(map(reads_scores, self.metrics.values()))

    def add(self, scored: Scored, totals: TotalsBySet, scores: ClientScores | None) -> None:
        """Weigh each client's sums as its rows weigh in the risk, and enter its own figures."""
        run, given = self._run, self._given
        for at, sample in enumerate(scored.by_client()):
            is_unseen, units = given.rows[at] == 0, float(scored.sizes[at])
            if not units or not (is_unseen or given.seen[at] or run.counts_undrawn):
                continue
            means = {name: sample.means(metric) for name, metric in self.metrics.items()}
            if self._is_alone:
                means = {name: self._alone(name, own, scored) for name, own in means.items()}
            rows, weight = scored.name, scored.weights[at]
            if is_unseen:
                rows, weight = RowSet.UNSEEN, units if run.by_size else 1
            totals.setdefault(rows, Totals()).add(self._to_add(means, units, sample, rows), weight)
            if scores and self._is_last and (run.metrics == "by client" or is_unseen):
                own = self._own_figures(means, units, has_curves=rows != RowSet.TRAINED)
                scores.put(slice(at, at + 1), own)

    def _alone(self, name: str, means: Arrays, scored: Scored) -> Arrays:
        """Return a metric's sums as a site without masks may send them."""
        units, metric = float(scored.sizes.sum()), self.metrics[name]
        is_histogram = metric.rows_in_bins(means) is not None
        # A metric without probabilities or bins counts right and wrong predictions.
        counts_cells = not (is_histogram or metric.needs_probabilities)
        if scored.has_small_class or (scored.has_small_cell and counts_cells):
            return {key: np.full(np.shape(own), np.nan) for key, own in means.items()}
        return self._in_own_bins(metric, means, units)

    def _in_own_bins(self, metric: Metric, means: Arrays, units: float) -> Arrays:
        if (shares := metric.rows_in_bins(means)) is None:
            return means
        return histograms.moved(means, histograms.targets_for([shares * units], self._least))

    def _to_add(
        self, means: dict[str, Arrays], units: float, sample: Sample, rows: RowSet
    ) -> Totals:
        """Return one client's part of the totals. A site sends only the last model's histograms.

        Under masks it first sends their counts without labels, and then the merged bins. It treats
        a sum of probabilities likewise, since that over a class of one is a patient's score.
        """
        totals = Totals(1)
        if self.keeps_scores_back and self._is_last and rows in BY_CLIENT:
            totals.class_sizes = {"people": sample.class_sizes(self._run.task.classes)}
        for name, own in means.items():
            metric = self.metrics[name]
            shares: Array | None = metric.rows_in_bins(own)
            if shares is None and metric.needs_probabilities and self._is_masked:
                if not self.keeps_scores_back and rows in BY_CLIENT:
                    totals.metrics[name] = own
            elif shares is None:
                totals.metrics[name] = own
            elif name in self._targets and self._is_masked:
                totals.metrics[name] = histograms.moved(own, self._targets[name])
            else:
                if self._is_last and not np.isnan(shares).any():
                    totals.people[name] = shares * units
                if not self._is_masked and (self._is_last or not self._is_alone):
                    totals.metrics[name] = own
        return totals

    def _own_figures(
        self, means: dict[str, Arrays], units: float, *, has_curves: bool
    ) -> ClientScores:
        own = ClientScores(np.array([units]))
        has_curves &= self._run.metrics == "by client" and self._run.task.classes == 2
        for name, metric in self.metrics.items():
            if any(np.isnan(sums).all() for sums in means[name].values()):
                continue
            own.figures[name] = np.array([metric.unbiased(means[name], units)])
            own.errors[name] = np.array([metric.standard_error(means[name], units)])
            if has_curves and units >= self._least:
                curve = metric.curve(self._in_own_bins(metric, means[name], units))
                if curve is not None:
                    own.curves[name] = curve[None]
        return own
