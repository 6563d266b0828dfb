"""What the nodes say of their data, merged into one account; a mismatch is refused by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clients.protocol.errors import InputError, listing
from clients.protocol.messages import ClientInfo, Description
from clients.protocol.specs import Array, Column, Scaling, Schema, sorted_labels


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
        infos = [info for description in self.descriptions for info in description.clients]
        return {info.name: info for info in sorted(infos, key=lambda info: info.name)}

    @cached_property
    def site_of(self) -> dict[str, Description]:
        """The description of the node that holds each named client."""
        return {info.name: d for d in self.descriptions for info in d.clients}

    @property
    def rows(self) -> int:
        """The rows that can be dealt."""
        return sum(description.rows for description in self.descriptions)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Each site's hash of its data; a simulation's is under 'data'."""
        return {d.site or "data": d.fingerprint for d in self.descriptions}


def summarise_data(descriptions: Sequence[Description], *, classes_named: bool) -> DataSummary:
    """Merge the sites' descriptions."""
    sites = tuple(sorted(descriptions, key=lambda description: description.site))
    if not sites[0].site:
        return DataSummary(sites[:1], sites[0].schema)
    for site in sites:
        if not site.clients:
            raise InputError(f"Site {site.site} has no rows of these classes. Check its labels.")
    names = Counter(info.name for site in sites for info in site.clients)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"Two nodes hold a client named {twice[0]!r}. Give each its own name.")

    def outline(site: Description) -> tuple[tuple[object, ...], Scaling | None]:
        return tuple(c.name for c in site.schema.columns) or site.schema.shape, site.scaling

    usual = Counter(map(outline, sites)).most_common(1)[0][0]
    for site in sites:
        if (own := outline(site)) != usual:
            extra, lacking = (
                [n for n in a[0] if n not in b[0]] for a, b in ((own, usual), (usual, own))
            )
            difference = f"rows of shape {own[0]} where the others have {usual[0]}"
            if site.schema.columns:
                difference = f"extra columns [{listing(extra)}] and lacks [{listing(lacking)}]"
            raise InputError(f"Site {site.site} has {difference}. Give all sites the same form.")
    columns = tuple(_merge_column(sites, at) for at in range(len(sites[0].schema.columns)))
    shape = (sum(column.width for column in columns),) if columns else sites[0].schema.shape
    classes = sites[0].schema.classes if classes_named else _merge_classes(sites)
    return DataSummary(sites, Schema(shape, classes, columns))


def _merge_column(sites: Sequence[Description], index: int) -> Column:
    columns = {site.site: site.schema.columns[index] for site in sites}
    name = next(iter(columns.values())).name
    numeric, textual = (
        [s for s, c in columns.items() if c.kind == k] for k in ("number", "category")
    )
    if numeric and textual:
        raise InputError(
            f"Column {name!r} holds numbers at {listing(numeric)} but text at {listing(textual)}. "
            f"Code it alike, or set categorical-columns={name}."
        )
    units = {columns[site].unit: site for site in numeric}
    if len(units) > 1:
        found = ", ".join(f"{unit or 'no unit'} at {site}" for unit, site in units.items())
        raise InputError(f"Column {name!r} has {found}. Write it in one unit at all sites.")
    categories = tuple(sorted({word for column in columns.values() for word in column.categories}))
    if textual:
        return Column(name, "category", categories)
    return Column(name, "number" if numeric else "empty", unit="".join(units))


def _merge_classes(sites: Sequence[Description]) -> tuple[str, ...]:
    counts = Counter(name for site in sites for name in site.schema.classes)
    strange = {s.site: [name for name in s.schema.classes if counts[name] == 1] for s in sites}
    if len(sites) > 1 and any(strange.values()):
        found = "; ".join(f"site {site} has {listing(own)}" for site, own in strange.items() if own)
        raise InputError(
            f"Some classes occur at one site only: {found}. Code the labels alike, or if that is "
            "as it should be, name all classes with the key classes."
        )
    return sorted_labels(set(counts))


def fit_scaling(sums: Array, schema: Schema, rules: int) -> tuple[Scaling, Scaling]:
    """Return the scaling of the inputs and of the label, from `ColumnSums.sums`.

    A category's input stays 0 or 1: standardising a rare one would swamp the kernel.
    """
    counts, totals, scatters = sums.transpose(1, 0, 2)
    count = np.maximum(counts.sum(axis=0), 1)
    mean = totals.sum(axis=0) / count
    between = counts * (totals / np.maximum(counts, 1) - mean) ** 2
    variance = (scatters + between).sum(axis=0) / count
    widths = [column.width for column in schema.columns]
    numeric = np.repeat([c.kind != "category" for c in schema.columns] + [True], [*widths, 1])
    rounding = 1e-13 if rules == 1 else 1e-26  # the first rules kept tables in single precision
    deviation = np.sqrt(np.where(numeric & (variance > rounding * mean**2), variance, 1))
    inputs = Scaling(tuple(mean[:-1].tolist()), tuple(deviation[:-1].tolist()))
    return inputs, Scaling() if rules == 1 else Scaling((float(mean[-1]),), (float(deviation[-1]),))
