"""A site's log in words, for a reader who is no programmer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

from fedgen_flwr.results import migrate

Entry = Mapping[str, Any]

_MOST_RUNS = 10
PUBLIC_KEY = "The site's public key"
_TEXTS = {
    "Describe.site": "The site's name",
    "Describe.clients.name": "The site's name",
    "Describe.schema.columns.name": "Names of columns",
    "Describe.schema.columns.categories": "Names of categories",
    "Describe.schema.classes": "Names of classes",
    "Describe.schema.columns.*": "Kinds and units of columns",
    "Describe.repeats.*": "The column that looks like an identifier",
    "Describe.missing_codes": "Usual codes for a missing value that some row has",
    "Describe.noise_mark": "A hash of the secret that the noise is drawn from",
    "Describe.fingerprint": "A random name for this version of the data",
    "Describe.secure_sums": "The sites that the policy lists for secure sums",
    "Describe.mask_key": PUBLIC_KEY,
    "*.notes.text": "Remark",
    "*.notes.level": "Kinds of remark",
    "Inspect.*": "Words that describe the model and the device",
}
_NUMBERS = {
    "Describe.class_rows": "which class is the commoner, or without secure sums the rounded counts",
    "Describe.clients.commonest_share": "the commonest class's share of the rows",
    "Describe.budget": "the policy's epsilon, and how much of it is spent",
    "Describe.repeats.*": "how many rows are copies",
    "Describe.*rows*": "numbers of rows, and the policy's min-rows",
    "Describe.*": "the form of a row, and the site's settings",
    "Inspect.*": "the model's size, and how fast the site trains it",
    "Inspect": "a first model, which is made from no row",
    "*.model.silent": "whether the site sent a model",
    "*.job.silent": "whether the site sent a model",
    "*.sums.model.*": "the model as trained on this site's rows",
    "*.models.model": "the model as trained on this site's rows",
    "*.sums.sent.*": "the algorithm's sums over the rows, such as gradients",
    "*.sums.noise.*": "the update's noise, and the update's size beside it, for a certificate",
    "*.states.*": "what the algorithm remembers about this site",
    "*.job.receipt": "how many rows each round used, and a hash of their positions",
    "*.job.steps": "how many local steps each round took",
    "*.job.bytes": "the size of the site's update",
    "*.job.*": "whether the training diverged",
    "*.by_client.rows.*": "how many rows were scored",
    "*weight*)": "how many rows were scored",
    "*.notes.*": "the form of a row, and the site's settings",
}
_TRAITS = {
    "errors": "the count of errors, or the sums of their squares",
    "losses": "sums of other losses",
    "labels": "the labels' counts, or their sum and sum of squares",
    "hits": "the counts of right and wrong predictions in each class, or sums of the errors",
    "scores": "sums of the last model's scores, with the labels",
    "histogram": "the last model's scores as a histogram, by class in bins of min-count people",
    "columns": "sums over the rows' inputs, under the cell rule",
    "inputs": "sums over the rows' inputs",
    "rows": "sums from which single rows could be rebuilt",
}


def by_study(entries: Iterable[Entry]) -> dict[str, dict[str, Any]]:
    """Return the `account` of each study in a log, in the order of their first entries."""
    studies: dict[str, list[Entry]] = {}
    for entry in entries:
        studies.setdefault(entry.get("study", ""), []).append(entry)
    return {study: account(own) for study, own in studies.items()}


def account(entries: Sequence[Entry]) -> dict[str, Any]:
    """Merge a study's entries. What has no words here appears under its place in the reply."""
    texts: dict[str, dict[str, None]] = {}
    for place, found in _items(entries, "texts"):
        texts.setdefault(_words(place, _TEXTS), {}).update(dict.fromkeys(found))
    whole = [entry for entry in entries if "asked" in entry]
    asked = [entry["asked"] for entry in whole]
    refusals = (entry["refused"] + _kept_back(entry) for entry in whole if "refused" in entry)
    sizes = [rows for entry in whole for rows in entry.get("rows", ())]
    return {
        "first": whole[0]["time"] if whole else "",
        "last": whole[-1]["time"] if whole else "",
        "requests": len(whole),
        "damaged_lines": sum(not entry for entry in entries),
        "labels": _distinct(one.get("label") for one in asked),
        "models": _distinct(model for one in asked for model in one.get("models", ())),
        "texts": {kind: list(found) for kind, found in texts.items()},
        "numbers": _kinds(whole, "numbers"),
        "masked": _kinds(whole, "masked"),
        "fewest_rows": min(sizes, default=None),
        "fingerprints": _distinct(f"{site}: {key}" for site, key in _items(whole, "fingerprints")),
        "refused": _distinct(refusals),
        "own_figures": list(dict(_items(entries, "own")).values()),
    }


def _items(entries: Iterable[Entry], field: str) -> list[Any]:
    """Return the keys and values of a field in all entries that have it."""
    return [pair for entry in entries for pair in entry.get(field, {}).items()]


def _words(place: str, table: Mapping[str, str]) -> str:
    return next((words for pattern, words in table.items() if fnmatch(place, pattern)), place)


def _kinds(entries: Sequence[Entry], field: str) -> list[str]:
    """Word the places of the numbers. A statistic goes by its title, or by its trait and name."""
    names_by_words: dict[str, list[str]] = {}
    for entry in entries:
        table = _NUMBERS if "statistics" in entry else _NUMBERS | migrate.LOG_PLACES
        for place in entry.get(field, ()):
            words, name = _words(place, table), ""
            for statistic, (trait, title) in entry.get("statistics", {}).items():
                if words == place and f"/{statistic}." in place:
                    words, name = (title, "") if title else (_TRAITS[trait], statistic)
            names_by_words.setdefault(words, []).append(name)
    return [
        f"{words} (for {', '.join(_distinct(names))})" if any(names) else words
        for words, names in names_by_words.items()
    ]


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(filter(None, items)))


def _kept_back(entry: Entry) -> str:
    return (
        f" For this site's owner, and not sent: {entry['kept_back']}" if entry["kept_back"] else ""
    )


def heading(study: str, found: Mapping[str, Any]) -> Iterator[str]:
    """Say which study it was, and what it asked for."""
    yield f"Study {study}" if study else "Messages that named no study"
    if found["requests"]:
        first, last = (found[end][:16].replace("T", " ") for end in ("first", "last"))
        yield f"  Requests from the server: {found['requests']:,}, from {first} to {last} (UTC)."
    if found["models"]:
        label = f", to predict {_quoted(found['labels'])}" if found["labels"] else ""
        yield f"  It asked for the model {_quoted(found['models'])}{label}."
    if found["damaged_lines"]:
        yield f"  {found['damaged_lines']:,} lines of the log are damaged, and cannot be read."


def lines(found: Mapping[str, Any], verb: str) -> Iterator[str]:
    """Word an `account`. `verb` is 'left' or 'would leave'."""
    texts = dict(found["texts"])
    remarks = [f"Remark: {text!r}" for text in texts.pop("Remark", ())]
    sections = {
        f"Texts that {verb}, in full": [f"{k}: {_quoted(own)}" for k, own in texts.items()]
        + remarks,
        f"Numbers that {verb} as they are": found["numbers"],
        f"Numbers that {verb} masked, so that the server can read only the sites' total": found[
            "masked"
        ],
        "Fingerprints of the sites' keys. Compare them with the other sites, not through the "
        "server": found["fingerprints"],
        "This site's own figures, which the server does not get": _own_lines(found["own_figures"]),
        "Refused, with this message to the server": found["refused"],
    }
    for title, items in sections.items():
        if items:
            yield f"  {title}:"
            yield from (f"    - {item}" for item in items)
    if fewest := found["fewest_rows"]:
        yield f"  The smallest set that was trained on or scored had {fewest} rows or groups."


def _own_lines(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    found = []
    for run in runs[:_MOST_RUNS]:
        figures = (f"{name.replace('_', ' ')} {run[name]:.4g}" for name in list(run)[1:])
        found.append(f"{run['model']}: {', '.join(figures)}")
    if len(runs) > _MOST_RUNS:
        found.append(f"--json has all {len(runs):,} runs.")
    return found


def _quoted(texts: Iterable[str]) -> str:
    return ", ".join(map(repr, texts))
