"""A paragraph for a paper's methods section, made from a study's own facts, and its references."""

import math
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import pandas as pd

from clients.protocol.errors import as_typed, listing
from fedgen_flwr.analysis.claims import is_picked_without_noise
from fedgen_flwr.analysis.new_site import ONE_STEP
from fedgen_flwr.analysis.statistics import in_setting, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.config.sweeps import spell
from fedgen_flwr.report.claims import guarantees, not_covered, rounded_up
from fedgen_flwr.report.description import description
from fedgen_flwr.report.setup_in_words import setup_in_words
from fedgen_flwr.results.summary import Headline

_PATHS = ("dataset", "dictionary", "init", "partition")
_REFERENCES = {
    "Beutel et al. 2020": "D. J. Beutel et al., Flower: A Friendly Federated Learning Research "
    "Framework, arXiv:2007.14390, 2020.",
    "Sefidgaran et al. 2024": "M. Sefidgaran, R. Chor, A. Zaidi and Y. Wan, Lessons from "
    "Generalization Error Analysis of Federated Learning: You May Communicate Less Often!, ICML "
    "2024.",
    "Hu et al. 2023": "X. Hu, S. Li and Y. Liu, Generalization Bounds for Federated Learning: Fast "
    "Rates, Unparticipating Clients and Unbounded Losses, ICLR 2023.",
    "Nadeau and Bengio 2003": "C. Nadeau and Y. Bengio, Inference for the Generalization Error, "
    "Machine Learning 52, 2003.",
    "Bonawitz et al. 2017": "K. Bonawitz et al., Practical Secure Aggregation for "
    "Privacy-Preserving Machine Learning, CCS 2017.",
    "Dong et al. 2022": "J. Dong, A. Roth and W. J. Su, Gaussian Differential Privacy, Journal of "
    "the Royal Statistical Society B 84, 2022.",
}


def methods_section(results: StoredStudy, headline: Headline) -> list[str]:
    """Return the paragraph, and then each reference that it cites."""
    version = results.summary["versions"]["fedgen"]
    sentences = [f"We used FedGen {version}, which runs on Flower (Beutel et al. 2020)."]
    row = results.runs.set_index("run", drop=False).loc[headline["model"]["run"]]
    if results.foreign:
        scored = "Each client scored it on its own rows, and all clients count the same."
        sentences += [description(results, row), scored, *guarantees(results, row)]
    elif "effects" in headline:
        card = results.card(row["run"])
        columns = listing((column.name for column in card.schema.columns), 100)
        sentences += [
            headline["description"],
            f"The outcome is {card.data.label_column or 'the label'}, and the inputs are "
            f"{columns}. The 95% intervals are Wald's.",
            *_protection(results, row),
            *headline["warnings"],
            _command(results),
        ]
    else:
        sentences += [
            *setup_in_words(results, row),
            *_protection(results, row),
            *_measuring(results, row),
            *_leaving_out(results, headline),
            *guarantees(results, row),
            _command(results),
        ]
    text = " ".join(sentences)
    cited = [reference for key, reference in _REFERENCES.items() if key in text]
    return [text, f"The FedGen developers, FedGen, version {version}. Software.", *cited]


def _command(results: StoredStudy) -> str:
    """Give every key that shaped the study, so that one without a sentence is not lost."""
    pairs = (
        as_typed(key, PurePath(str(value)).name if key in _PATHS else spell(value))
        for key, value in results.given_keys().items()
    )
    return f"The command was `{' '.join(['fedgen run', *pairs])}`."


def _protection(results: StoredStudy, row: "pd.Series[Any]") -> Iterator[str]:
    card = results.card(row["run"])
    if card.task.left_out and card.schema.columns:
        names = listing((card.schema.input_names[at] for at in card.task.left_out), 100)
        yield f"These inputs were left out to protect small cells: {names}."
    if results.value_in(row, "secure-sums") is True:
        yield "The clients' sums were masked (Bonawitz et al. 2017), and only totals were read."
    if results.is_private and float(results.value_in(row, "epsilon")) < math.inf:
        unit = "group" if card.data.group_column else "row"
        yield (
            f"Each {unit}'s gradient was clipped to the norm "
            f"{float(results.value_in(row, 'row-clip')):g}, and each client added Gaussian noise."
        )
        if card.privacy and not is_picked_without_noise(results, row["run"]):
            epsilon, delta = rounded_up(card.privacy.epsilon), rounded_up(card.privacy.delta)
            yield (
                f"By the accounting of Dong et al. 2022, the model has ε = {epsilon:g} at δ = "
                f"{delta:g}, which does not cover {not_covered(card)}."
            )
        else:
            yield "The model has no ε, since rows also shaped it without noise."


def _measuring(results: StoredStudy, row: "pd.Series[Any]") -> Iterator[str]:
    if results.holds_nothing_out:
        yield "No row of a client that trained was held out."
        return
    unit = "groups" if results.config.get("group-column") else "rows"
    trials = results.runs["trial"].nunique()
    setting = in_setting(results.runs, row[list(results.sweep.keys)].dropna().to_dict())
    fewest, most = setting["held_out_rows"].agg(["min", "max"])
    count = f"{most:,.0f}" if fewest == most else f"{fewest:,.0f} to {most:,.0f}"
    yield f"Its {results.risk_kind} was measured on {count} {unit} that did not train."
    if "unseen_risk" in results.sweep.figures:
        unseen = results.clients[results.clients["run"] == row["run"]].query("role == 'unseen'")
        yield (
            f"It was also measured on {unseen['held_out_rows'].sum():,.0f} {unit} of {len(unseen)} "
            f"further client{'s' * (len(unseen) > 1)} that never trained (Hu et al. 2023)."
        )
    yield from _sweep(results, row)
    if results.tuned:
        yield f"We picked {', '.join(results.tuned)} in each trial on separate validation {unit}."
    if trials > 1:
        yield f"Figures are means over {trials} trials, each with a new split."
    if results.sweep.corrected:
        yield (
            "The 95% intervals are for the models that were trained. They follow from the number "
            f"of held-out {unit}, and over trials from the correction of Nadeau and Bengio 2003."
        )
    elif trials > 1:
        yield "They have 95% Student intervals."
    yield f"The seed was {results.value_in(row, 'seed')}."


def _sweep(results: StoredStudy, row: "pd.Series[Any]") -> Iterator[str]:
    varied = [key.replace("_", "-") for key in (*results.sweep.keys, *results.tuned)]
    if not varied:
        return
    grids = [f"{key} over {{{str(results.config[key]).replace(',', ', ')}}}" for key in varied]
    setting = label({key: row[key] for key in (*results.sweep.keys, *results.tuned)})
    yield f"We varied {' and '.join(grids)}. The sentences above describe {setting}."
    by_setting = pd.DataFrame(results.summary.get("resolved_by_setting", ()))
    for key, values in by_setting.items():
        if key.replace("_", "-") not in (*varied, "left-out") and values.nunique() > 1:
            yield f"The default of {key} followed, and was {listing(values.dropna().unique())}."


def _leaving_out(results: StoredStudy, headline: Headline) -> Iterator[str]:
    ranges = headline.get("new_site", ())
    if not ranges or ranges[0]["withheld"]:
        return
    sites, is_approximate = ranges[0]["sites"], ranges[0]["method"] == ONE_STEP
    how = (
        ", approximated by one Newton step" if is_approximate and results.summary["classes"] else ""
    )
    yield f"Each of {sites} sites was scored by the model that is trained without it{how}."
    if results.value_in(results.runs.iloc[0], "secure-sums") is True:
        yield "Before they were summed, the sites blurred their figures with a little noise."
    yield (
        "The range for one new site is a 95% prediction interval from those sites' mean and "
        "deviation, by Student's t, on the logit scale for shares and the AUC, and on the "
        "logarithmic one for ratios and squared errors."
    )
