"""Which of the candidates of `tune` are picked. Only those are a study's runs."""

import pandas as pd


def with_picks(candidates: pd.DataFrame) -> pd.DataFrame:
    """Mark the lowest validation risk of each group whose candidates have all ended.

    A tie goes to the first in the sweep. If none reached its last round, one that diverged is
    picked, so that the results say so.
    """
    if candidates.empty:
        return candidates
    ended = candidates.groupby("group")["run"].transform("size") == candidates["candidates"]
    rank = candidates["status"].map({"finished": 0, "diverged": 1, "given up": 2})
    ranked = candidates.assign(rank=rank)[ended].sort_values(["rank", "validation_risk"])
    picked = ranked.drop_duplicates("group")["run"]
    return candidates.assign(picked=candidates["run"].isin(picked))
