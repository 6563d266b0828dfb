"""Remake the figures and tables of docs/reproduction.md: python -m experiments.reproduce DOCS

A recipe whose results are already in the output folder, under its own name, is resumed and not
run again.
"""

import re
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import fedgen_flwr
from experiments import claims, published
from fedgen_flwr.config.sweeps import output_directory

TABLES: dict[str, Callable[[claims.Load], Iterable[claims.Claim]]] = {
    "text": lambda load: claims.svm_claims(load, ""),
    "relay": lambda load: claims.svm_claims(load, "-relay"),
    "rounds": claims.rounds_claims,
    "cifar_mlp": claims.cifar_claims,
    "writers_mlp": claims.writers_claims,
    "regression": claims.regression_claims,
    "mcmahan": published.mcmahan_claims,
    "niid_bench": published.niid_bench_claims,
    "flamby": published.flamby_claims,
}
_SAY_TRIALS = ("cifar_mlp", "writers_mlp")


@cache
def results_of(recipe: str) -> fedgen_flwr.Results:
    """Return a recipe's finished results."""
    if not (folder := output_directory() / recipe).exists():
        return fedgen_flwr.run(recipe, name=recipe)
    results = fedgen_flwr.load(folder)
    return results if results.status == "finished" else fedgen_flwr.resume(folder)


def table(name: str) -> str:
    """Return a table of claims as Markdown."""
    lines = ["| claim | effect | verdict |", "|---|---|---|"]
    for claim in TABLES[name](results_of):
        verdict = claim.verdict
        if verdict == claims.UNDECIDED and name in _SAY_TRIALS:
            verdict += f"; about {claim.trials_needed:.0f} trials would decide it at this mean"
        lines.append(f"| {claim.text} | {claim.effect} | {verdict} |")
    return "\n".join(lines)


def main(docs: Path) -> None:
    """Fill in the page's marked tables, and copy the figures that it shows."""
    page = docs / "reproduction.md"
    text = re.sub(
        r"(<!-- claims: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{table(found[2])}\n{found[3]}",
        page.read_text("utf-8"),
        flags=re.DOTALL,
    )
    page.write_text(text, "utf-8")
    (docs / "figures").mkdir(exist_ok=True)
    for recipe, figure in re.findall(r"\(figures/([\w-]+)\.([\w-]+)\.png\)", text):
        source = results_of(recipe).path / f"figures/{figure}.png"
        shutil.copy(source, docs / f"figures/{recipe}.{figure}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
