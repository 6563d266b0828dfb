"""A study's results, as users get them."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from clients.protocol.errors import InputError
from fedgen_flwr.analysis import headline, rates
from fedgen_flwr.analysis.advice import Advice, advise_rounds
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.results.fingerprints import require_same_code
from fedgen_flwr.results.folder import Folder, find_folder
from fedgen_flwr.results.models import SavedModel, candidates_of, picked

if TYPE_CHECKING:
    from fedgen_flwr.estimator import Estimator


class Results:
    """The tables and conclusions of a results folder. Get one from `run` or `load`.

    Attributes:
        path: The folder.
        summary: The content of summary.json.
    """

    def __init__(self, path: Path, summary: dict[str, Any] | None = None) -> None:
        self.path, self._folder = path, Folder(path)
        self.summary = summary or self._folder.read_summary()
        if summary is None and self.status == "running" and not self._folder.is_being_written():
            self.summary = self._folder.read_summary()  # it may have finished just now
            if self.status == "running":
                self.summary["status"] = "interrupted"

    @property
    def status(self) -> str:
        """'running', 'finished', 'interrupted' or 'failed'."""
        return str(self.summary["status"])

    @cached_property
    def config(self) -> dict[str, Any]:
        """The resolved configuration."""
        return self._folder.read_config().flat()

    def _table(self, name: str) -> pd.DataFrame:
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not on this machine. Copy it here and `load` it.")
        return self._folder.read_table(name)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each finished run."""
        return self._table("runs")

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each run and evaluated round."""
        return self._table("rounds")

    @cached_property
    def certificates(self) -> pd.DataFrame:
        """A row for each run and bound."""
        return self._table("certificates")

    @cached_property
    def withheld(self) -> pd.DataFrame:
        """A row for each run and bound whose conditions fail, with the reason."""
        return self._table("withheld")

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row for each run and client."""
        return self._table("clients")

    @cached_property
    def baselines(self) -> pd.DataFrame:
        """Each client's risk when it trains alone, and when all rows are pooled."""
        return self._table("baselines")

    @cached_property
    def contraction(self) -> pd.DataFrame:
        """The estimates of q, under the key `contraction`."""
        return self._table("contraction")

    @cached_property
    def sweep(self) -> Sweep:
        """The runs with their swept keys. Not part of the public interface."""
        if self.runs.empty or self.runs["population_risk"].isna().all():
            raise InputError(
                f"{self.path} has no finished run; it is {self.status}. See `fedgen show`."
            )
        # Runs that lost different clients measure different risks; those that lost least count.
        ended = self.runs["status"] != "diverged"
        counted = ~ended | (self.runs["remark"] == min(self.runs["remark"][ended], key=len))
        return Sweep(
            self.runs[counted],
            tuple(self.summary["swept"]),
            corrected=self.summary["intervals"] == "corrected",
            regression=not self.summary["classes"],
        )

    def means(self, *figures: str) -> pd.DataFrame:
        """Return each setting's means with 95% intervals, of the risks or of these columns."""
        return self.sweep.means(figures)

    def differences(self, key: str, *figures: str, versus: object = None) -> pd.DataFrame:
        """Return paired differences between a swept key's values and `versus`, or its first."""
        return self.sweep.differences(key, versus, figures)

    def slopes(self) -> pd.DataFrame:
        """Return log-log slopes in K and in n, beside those that the theorems predict."""
        return rates.slopes(self.sweep)

    def advise(
        self,
        tolerance: float | None = None,
        *,
        price_per_round: float = 0.0,
        price_per_megabyte: float = 0.0,
    ) -> list[Advice]:
        """Return the fewest rounds within `tolerance` of the best; nothing if none were swept.

        The default tolerance is 0.005, or for a regression 5% of the best risk. Prices are in
        units of risk.
        """
        return advise_rounds(
            self.sweep,
            folder=str(self.path),
            tolerance=tolerance,
            price_per_round=price_per_round,
            price_per_megabyte=price_per_megabyte,
        )

    def headline(self) -> dict[str, Any]:
        """Return what summary.json has under 'headline', for the runs finished so far."""
        stored: dict[str, Any] | None = self.summary.get("headline")
        return stored or headline.headline(self)

    def model(self, run: int | None = None) -> SavedModel:
        """Return a run's final model; by default the one that the study names."""
        if run is None:
            run, candidates = self.headline()["model"]["run"], candidates_of(self.headline())
        else:
            candidates = self.summary["runs_planned"]
        parameters, card = self._folder.read_model(run)
        name = card.training.model
        code = {name: digest} if (digest := self.summary.get("code", {}).get(name)) else {}
        return SavedModel(parameters, replace(picked(card, candidates), code=code))

    def estimator(self, run: int | None = None, *, accept_edits: bool = False) -> "Estimator":
        """Return that model in the style of a fitted scikit-learn estimator.

        If the model is your own code and that was edited since, this is refused unless you
        `accept_edits`.
        """
        from fedgen_flwr.estimator import Estimator

        model = self.model(run)
        if not accept_edits:
            require_same_code(model.card.code, "accept_edits=True")
        return Estimator(model)

    def report(self) -> Path:
        """Write report.html and figures/, and return the page's path."""
        from fedgen_flwr.report.page import write_report

        return write_report(self)

    def _repr_html_(self) -> str | None:
        from fedgen_flwr.report.page import notebook_html

        return notebook_html(self) if self.path.is_dir() and len(self.runs) else None

    def __repr__(self) -> str:
        counts = f"{self.summary['runs_finished']} of {self.summary['runs_planned']} runs"
        return f"<Results {self.path.name}: {self.status}, {counts}>"


def load(results: str | Path = "", /, *, output_dir: str | Path = "") -> Results:
    """Open a results folder by its path or name; by default the latest."""
    return Results(find_folder(results, str(output_dir)).path)
