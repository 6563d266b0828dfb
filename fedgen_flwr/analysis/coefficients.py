"""A linear model's coefficients, in the units and under the names of its table's columns."""

import numpy as np
import pandas as pd

from clients.learners.registry import encoder_of, make_learner
from clients.protocol.specs import Array
from fedgen_flwr.results.cards import ModelCard


def coefficients(parameters: Array, card: ModelCard) -> pd.DataFrame:
    """Return a row for each input and the intercept; nothing unless it is a table's regression."""
    if card.training.model not in ("logistic", "linear") or not card.schema.columns:
        return pd.DataFrame()
    learner = make_learner(card.task, card.training)
    mean, deviation = np.array([card.task.scaling.mean, card.task.scaling.deviation])
    rows = encoder_of(learner, card.task)(np.vstack([mean, mean + np.diag(deviation)]))
    outputs = learner.predict(parameters[None], rows)[0]
    slopes = (outputs[1:] - outputs[0]) / deviation[:, None]
    values = np.vstack([slopes, outputs[0] - mean @ slopes])
    names = [
        f"{column.name} = {category}" if column.categories else column.name
        for column in card.schema.columns
        for category in column.categories or ("",)
    ]
    table = pd.DataFrame({"input": [*names, "(intercept)"]})
    if len(classes := card.schema.classes) > 2:
        return table.join(pd.DataFrame(values, columns=[f"class {name}" for name in classes]))
    table["coefficient"] = values[:, -1]
    return table.assign(odds_ratio=np.exp(values[:, -1].clip(-700, 700))) if classes else table
