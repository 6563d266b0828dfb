"""What the nodes say of their data, merged into one account; a mismatch is refused by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mode

from clients.protocol.data import Column, DataSpec, Repeats, Scaling, Schema, sorted_labels
from clients.protocol.errors import InputError, as_typed, listing
from clients.protocol.labels import as_spelt, positive_last, refuse_mixed_spellings
from clients.protocol.messages import ClientInfo, Describe, Description


@dataclass(frozen=True)
class DataSummary:
    """The federation's data: one simulated node's description, or one for each site."""

    descriptions: tuple[Description, ...]
    schema: Schema

    @property
    def simulated(self) -> bool:
        """Whether any node can host any client."""
        return not self.descriptions[0].site

    @cached_property
    def clients(self) -> dict[str, ClientInfo]:
        """The clients that the data name, sorted by name."""
        infos = {info.name: info for site in self.descriptions for info in site.clients}
        return dict(sorted(infos.items()))

    @cached_property
    def site_of(self) -> dict[str, Description]:
        """The description of the node that holds each named client."""
        return {info.name: d for d in self.descriptions for info in d.clients}

    @property
    def rows(self) -> int:
        """The rows that can be dealt."""
        return sum(description.rows for description in self.descriptions)

    @property
    def rows_per_group(self) -> float:
        """The mean size of a group at all sites together; 1 without groups."""
        groups = sum(description.grouped_rows for description in self.descriptions)
        return sum(site.rows_read for site in self.descriptions) / groups if groups else 1.0

    @property
    def reserves(self) -> bool:
        """Whether each client reserves a slice of its rows for scaling or for bins."""
        return self.descriptions[0].reserves

    @property
    def min_count(self) -> int:
        """The highest `min-count` of the study and of any site."""
        return max(description.min_count for description in self.descriptions)

    @property
    def repeats(self) -> Repeats:
        """The signs at any site that rows are not independent."""
        found = [description.repeats for description in self.descriptions]
        identifier, shared = max(r.identifier for r in found), found[0].shared_groups
        return Repeats(
            sum(r.copies for r in found), identifier, shared, any(r.are_kept for r in found)
        )

    @property
    def fingerprints(self) -> dict[str, str]:
        """Each site's hash of its data; a simulation's is under 'data'."""
        return {d.site or "data": d.fingerprint for d in self.descriptions}


def summarise_data(descriptions: Sequence[Description], request: Describe) -> DataSummary:
    """Merge the sites' descriptions."""
    sites, data = tuple(sorted(descriptions, key=lambda site: site.site)), request.data
    if sites[0].site:
        sites = _in_one_spelling(sites) if sites[0].schema.columns else sites
        schema = _merge_schemas(sites, data)
    else:
        sites, schema = sites[:1], sites[0].schema
    if schema.columns:
        names = [column.name for column in schema.columns]
        schema = schema.with_columns(column for column in schema.columns if column.width)
        if not schema.columns:
            raise InputError(
                f"No input is left, since no text in {listing(names)} has several rows. Add a "
                "column of numbers or of categories."
            )
    is_open = not data.names_classes and not request.has_weights
    if is_open and len(schema.classes) == 2:
        rows = dict.fromkeys(schema.classes, 0)
        for site in sites:
            for name, count in zip(site.schema.classes, site.class_rows, strict=False):
                rows[name] += count
        schema = replace(schema, classes=positive_last(rows))
    return DataSummary(sites, schema)


def _in_one_spelling(sites: Sequence[Description]) -> tuple[Description, ...]:
    """Give classes that differ only in letter case the spelling of the first site that has them."""
    known: list[str] = []
    respelt = []
    for site in sites:
        classes = tuple(as_spelt(name, known) for name in site.schema.classes)
        respelt.append(replace(site, schema=replace(site.schema, classes=classes)))
        known += classes
    return tuple(respelt)


def _merge_schemas(sites: Sequence[Description], data: DataSpec) -> Schema:
    for site in sites:
        if not site.clients:
            raise InputError(f"Site {site.site} has no rows of these classes. Check its labels.")
    names = Counter(info.name for site in sites for info in site.clients)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"Two nodes hold a client named {twice[0]!r}. Give each its own name.")

    def outline(site: Description) -> tuple[tuple[object, ...], Scaling | None]:
        return tuple(c.name for c in site.schema.columns) or site.schema.shape, site.scaling

    usual = mode(map(outline, sites))
    for site in sites:
        if outline(site) != usual:
            own, others = outline(site)[0], usual[0]
            difference = f"rows of shape {own} where the others have {others}"
            if site.schema.columns:
                extra = listing(name for name in own if name not in others)
                lacking = listing(name for name in others if name not in own)
                difference = f"extra columns [{extra}] and lacks [{lacking}]"
            raise InputError(f"Site {site.site} has {difference}. Give all sites the same form.")
    if data.dictionary:
        return sites[0].schema
    columns = tuple(_merge_column(sites, at) for at in range(len(sites[0].schema.columns)))
    classes = sites[0].schema.classes if data.names_classes else _merge_classes(sites)
    return Schema(sites[0].schema.shape, classes, columns)


def _merge_column(sites: Sequence[Description], index: int) -> Column:
    columns = {site.site: site.schema.columns[index] for site in sites}
    name = sites[0].schema.columns[index].name
    numeric, textual = (
        [s for s, c in columns.items() if c.kind == k] for k in ("number", "category")
    )
    if numeric and textual:
        raise InputError(
            f"Column {name!r} holds numbers at {listing(numeric)} but text at {listing(textual)}. "
            f"Code it alike, or set {as_typed('categorical-columns', name)}."
        )
    units = {columns[site].unit: site for site in numeric}
    if len(units) > 1:
        found = ", ".join(f"{unit or 'no unit'} at {site}" for unit, site in units.items())
        raise InputError(f"Column {name!r} has {found}. Write it in one unit at all sites.")
    categories = tuple(sorted({word for column in columns.values() for word in column.categories}))
    marks_gaps = any(column.marks_gaps for column in columns.values())
    if textual:
        return Column(name, "category", categories, marks_gaps=marks_gaps and bool(categories))
    forms = {columns[site].date_form for site in numeric}
    form = forms.pop() if len(forms) == 1 else ""
    return Column(name, "number" if numeric else "empty", (), "".join(units), marks_gaps, form)


def _merge_classes(sites: Sequence[Description]) -> tuple[str, ...]:
    counts = Counter(name for site in sites for name in site.schema.classes)
    strange = {s.site: [name for name in s.schema.classes if counts[name] == 1] for s in sites}
    if len(sites) > 1 and any(strange.values()):
        found = "; ".join(f"site {site} has {listing(own)}" for site, own in strange.items() if own)
        raise InputError(
            f"Some classes are named by one site only: {found}. Code the labels alike. If they "
            "are, list all classes in the key classes or in a dictionary: a site may lack a class, "
            "or keep back the name of one that is rare there."
        )
    refuse_mixed_spellings({site.site: site.schema.classes for site in sites})
    return sorted_labels(set(counts))
