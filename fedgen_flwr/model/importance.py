"""Which of a table's columns a forest uses most."""

import numpy as np
import pandas as pd

from clients.learners.registry import make_learner
from clients.learners.trees.forest import features_of, importances
from clients.learners.trees.learner import BoostedTrees
from clients.protocol.arrays import Array
from fedgen_flwr.results.cards import ModelCard


def importance(parameters: Array, card: ModelCard) -> pd.DataFrame:
    """Return each column's share of the gain of all splits; nothing unless the model is trees."""
    if card.family is not BoostedTrees.family:
        return pd.DataFrame()
    learner = make_learner(card.task, card.training)
    assert isinstance(learner, BoostedTrees)
    starts = [feature.start for feature in features_of(card.task)]
    gains = importances(learner.trees(parameters), len(starts))
    names = np.repeat([c.name for c in card.schema.columns], [c.width for c in card.schema.columns])
    shares = pd.Series(gains / (gains.sum() or 1)).groupby(names[starts]).sum()
    return shares.sort_values(ascending=False).rename_axis("column").reset_index(name="importance")
