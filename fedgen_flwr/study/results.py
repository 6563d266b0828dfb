"""A study's results, as users get them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from clients.protocol import __version__
from clients.protocol.errors import InputError
from clients.protocol.plugins import OBJECT
from fedgen_flwr.analysis import comparison
from fedgen_flwr.analysis.breakdowns import by_class, decision_curve
from fedgen_flwr.analysis.claims import is_picked_without_noise, problem_keys
from fedgen_flwr.analysis.methods import method_key
from fedgen_flwr.analysis.new_site import new_site
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.config.object_digest import have_the_same_code
from fedgen_flwr.config.objects import reference_to
from fedgen_flwr.model.coefficients import coefficients, importance
from fedgen_flwr.model.saved import NOT_TRAINED_HERE, SavedModel
from fedgen_flwr.report import advice, headline
from fedgen_flwr.report.advice import Advice
from fedgen_flwr.report.latex import USUAL_FIGURES, latex_table
from fedgen_flwr.report.selection import fixed_at, select
from fedgen_flwr.results.files import write_atomically
from fedgen_flwr.results.fingerprints import require_same_code
from fedgen_flwr.results.folder import find_folder
from fedgen_flwr.results.summary import Headline, candidates_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from fedgen_flwr.model.estimator import Estimator


class Results(StoredStudy):
    """The tables and conclusions of a results folder. Get one from `run` or `load`.

    Attributes:
        path: The folder.
        summary: The content of summary.json.
    """

    def headline(self) -> Headline:
        """Return what summary.json has under 'headline', for the runs finished so far."""
        return self.summary.get("headline") or headline.headline(self)

    def headline_to_print(self) -> Headline:
        """Return the headline in today's words. Not part of the public interface.

        Another release's sentences may have been corrected since.
        """
        stored = self.headline()
        if self.summary["versions"]["fedgen"] == __version__ or not self.path.is_dir():
            return stored
        anew = headline.headline(self)
        return anew if anew["model"]["run"] == stored["model"]["run"] else stored

    def advise(
        self,
        tolerance: float | None = None,
        *,
        price_per_round: float = 0.0,
        price_per_megabyte: float = 0.0,
    ) -> list[Advice]:
        """Return the fewest rounds within `tolerance` of the best; nothing if none were swept.

        After a sweep of `epsilon`, the smallest value within the tolerance follows.
        The default tolerance is 0.005, or for a regression 5% of the best risk. Prices are in
        units of risk.
        """
        return advice.advise(self, tolerance, price_per_round, price_per_megabyte)

    def model(self, run: int | None = None, *, last: bool = False) -> SavedModel:
        """Return a run's model; by default the one that the study names.

        Under `held-out=checkpoint` that is the certified checkpoint, unless you ask for the `last`.
        """
        if self.foreign:
            raise InputError(NOT_TRAINED_HERE.format(self.path))
        if run is None:
            run, candidates = self.headline()["model"]["run"], candidates_of(self.headline())
        else:
            candidates = self.summary["runs_planned"]
        parameters, card = self._folder.read_model(run, last=last)
        name = card.training.model
        digest = self.summary.get("code", {}).get(name)
        code = {name: digest} if digest else {}
        card = replace(card.picked_among(candidates), code=code).to_share()
        is_named = card.privacy and run == self.headline()["model"]["run"]
        if is_named and is_picked_without_noise(self, run):
            card = replace(card, privacy=None)
        return SavedModel(parameters, card)

    def estimator(
        self, run: int | None = None, *, accept_edits: bool = False, model: object = ""
    ) -> "Estimator":
        """Return that model in the style of a fitted scikit-learn estimator.

        If the model is your own code and that was edited since, this is refused unless you
        `accept_edits`. If that code now has another name, give its `module:factory` as `model`.
        A model that was a Python object must be given as `model` in any later process.
        """
        from fedgen_flwr.model.estimator import Estimator

        saved = self.model(run)
        if model != "":
            own, given = saved.card.training.model, reference_to("model", model)
            are_objects = own.startswith(OBJECT) and given.startswith(OBJECT)
            if are_objects and not (accept_edits or have_the_same_code(own, given)):
                raise InputError(
                    f"The study trained {own}, and {given} has other code or settings. Give the "
                    "same, or if it computes the same, add accept_edits=True."
                )
            training = replace(saved.card.training, model=given)
            saved = replace(saved, card=replace(saved.card, training=training))
        elif not accept_edits:
            require_same_code(saved.card.code, "accept_edits=True")
        return Estimator(saved)

    def coefficients(self, run: int | None = None) -> pd.DataFrame:
        """Return a logistic or linear regression's weights, in its table's own units.

        They are not effects. Under `model=effects`, return those, with intervals and p-values.
        """
        model = self.model(run)
        return coefficients(model.parameters, model.card)

    def importance(self, run: int | None = None) -> pd.DataFrame:
        """Return each column's share of the gain of a forest's splits."""
        model = self.model(run)
        return importance(model.parameters, model.card)

    def by_class(self) -> pd.DataFrame:
        """Of more than two classes, return each one's sensitivity, AUC and confusions."""
        return by_class(self)

    def new_site(self) -> pd.DataFrame:
        """Return each setting's 95% range for one new site: a row for each measure.

        It is an estimate that assumes a site like those of the study. Where there is none, the row
        of the risk says why under `withheld`. Without named sites the table is empty.
        """
        return new_site(self)

    def decision_curve(self) -> pd.DataFrame:
        """Return the net benefit of the `model` and of `treat_all` at each `threshold`."""
        return decision_curve(self)

    def plot(
        self,
        y: str | Sequence[str] = "population_risk",
        x: str | None = None,
        by: str | Sequence[str] | None = None,
        *,
        ax: "Axes | None" = None,
        labels: Mapping[Any, str] | None = None,
        accuracy: bool = False,
        **fixed: Any,
    ) -> "Axes":
        """Draw one panel with 95% intervals, and return its Matplotlib axes.

        Args:
            y: One or more columns of `runs` and names in `certificates`. A bound that follows a gap
                is drawn less what that gap subtracts, so that the two can be compared.
            x: A swept key, by default the main one, or 'round' for learning curves.
            by: The swept keys that get a line for each value; by default all others.
            ax: The axes to draw on; by default those of a new figure of one column's width.
            labels: Your own words for figures, bounds, keys and values.
            accuracy: Whether to show one minus each error rate.
            fixed: Values of swept keys to keep to, as in `alpha=0.1`.
        """
        from fedgen_flwr.report.plot import plot

        names, labels = [y] if isinstance(y, str) else y, labels or {}
        sweep, shown = select(self, names, labels, accuracy=accuracy, by_round=x == "round")
        by = [by] if isinstance(by, str) else by
        return plot(fixed_at(sweep, fixed), shown, x, by, labels, ax)

    def latex(
        self,
        *figures: str,
        labels: Mapping[Any, str] | None = None,
        accuracy: bool = False,
        spread: str | None = "interval",
        differences: bool = False,
        caption: str | None = None,
        **fixed: Any,
    ) -> str:
        """Return a booktabs table with a row for each setting.

        Bold marks an error, AUC, average precision or R² that is clearly the best among the values
        of the last key, by paired differences. All text is escaped.

        Args:
            figures: Each a name as in `y` of `plot`; by default the error on new rows and the gap.
            labels, accuracy, fixed: As for `plot`.
            spread: The 95% 'interval', the standard 'deviation' over trials, or None.
            differences: Whether to add the first figure's paired difference from the last key's
                first value. All those intervals hold together.
            caption: If given, the table is a float, whose caption also says how to read it.
        """
        sweep, shown = select(self, figures or USUAL_FIGURES, labels or {}, accuracy=accuracy)
        return latex_table(
            fixed_at(sweep, fixed),
            shown,
            labels or {},
            spread,
            caption,
            differences=differences,
            problem_keys=problem_keys(self),
            delta=self.config["delta"],
        )

    def report(self, target: float | None = None) -> Path:
        """Write the report and its files, and return its path. `methods` explains `target`."""
        from fedgen_flwr.report.page import write_report

        if self.summary["swept"] and not self.holds_nothing_out:
            if method_key(self.sweep):
                name, table = "methods.tex", self.latex("population_risk", differences=True)
            else:
                name, table = "table.tex", self.latex()
            write_atomically(self.path / name, table.encode())
        return write_report(self, self.headline_to_print(), target)

    def _repr_html_(self) -> str | None:
        from fedgen_flwr.report.page import notebook_html

        has_runs = self.path.is_dir() and len(self.runs)
        return notebook_html(self, self.headline_to_print()) if has_runs else None

    def __repr__(self) -> str:
        counts = f"{self.summary['runs_finished']} of {self.summary['runs_planned']} runs"
        return f"<Results {self.path.name}: {self.status}, {counts}>"


def load(results: str | Path = "", /, *, output_dir: str | Path = "") -> Results:
    """Open a results folder by its path or name; by default the latest."""
    return Results(find_folder(results, str(output_dir)).path)


def compare(*studies: str | Path | Results, output_dir: str | Path = "") -> pd.DataFrame:
    """Return a row for each setting of these studies, with its differences from the first study.

    The column `paired` says whether the two had the same rows, trial by trial.
    """
    return comparison.side_by_side(
        [s if isinstance(s, Results) else load(s, output_dir=output_dir) for s in studies]
    )
