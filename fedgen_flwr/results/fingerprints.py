"""Fingerprints of the user's own code, by which an edit after training is noticed."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from clients.protocol.errors import InputError, listing
from clients.protocol.plugins import search_working_directory


def code_fingerprints(references: Iterable[str]) -> dict[str, str]:
    """Hash the code behind each `module:factory` that is on this machine.

    The code is read and not run, since a server need not have PyTorch. It is what the factory
    uses of its own file, and the files beside it that it imports. Comments, docstrings and
    layout do not count.
    """
    found = {}
    for reference in sorted({reference for reference in references if ":" in reference}):
        if sources := list(_sources(*reference.split(":", 1))):
            found[reference] = sha256("\n".join(sources).encode()).hexdigest()[:16]
    return found


def edited(stored: dict[str, str]) -> list[str]:
    """Return the references whose code is no longer what these fingerprints were taken of."""
    now = code_fingerprints(stored)
    return [name for name, digest in stored.items() if now.get(name, digest) != digest]


def require_same_code(stored: dict[str, str], override: str) -> None:
    """Refuse edited code. `override` is what the user types to say that the edit is harmless."""
    if names := edited(stored):
        raise InputError(
            f"The code of {listing(names)} has been edited since the training, so it may compute "
            f"something else now. Put it back, or if the edit changes no result, add {override}."
        )


def _sources(module: str, name: str) -> Iterator[str]:
    if (file := _file_of(module)) is None:
        yield from _notebook_sources(getattr(sys.modules.get(module), name, None))
        return
    root = file.parents[module.count(".") + (file.name == "__init__.py")]
    statements = _used_by(name, _parse(file))
    waiting, seen = [(file, statements)], {file}
    while waiting:
        file, statements = waiting.pop(0)
        yield from map(ast.unparse, statements)
        for other in _imported_files(statements, file, root):
            if other not in seen:
                seen.add(other)
                waiting.append((other, _parse(other)))


def _file_of(module: str) -> Path | None:
    search_working_directory()
    if module in sys.modules:
        origin = getattr(sys.modules[module], "__file__", None)
    else:
        try:
            origin = getattr(find_spec(module), "origin", None)
        except ImportError:
            return None
    return Path(origin) if origin and origin.endswith(".py") and Path(origin).is_file() else None


def _notebook_sources(factory: object) -> Iterator[str]:
    """A notebook has no file, but Python keeps the source of each function and method."""
    members = vars(factory).values() if isinstance(factory, type) else [factory]
    for member in members:
        if inspect.isfunction(member):
            try:
                yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(member))))
            except OSError:  # typed at a plain prompt, or made by `dataclass`
                continue


def _parse(file: Path) -> list[ast.stmt]:
    """Return a file's statements without their docstrings."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}. Correct it.") from None
    for node in ast.walk(tree):
        documented = ast.Module | ast.ClassDef | ast.FunctionDef
        if isinstance(node, documented) and ast.get_docstring(node):
            node.body = node.body[1:]
    return tree.body


def _used_by(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that define a name, and those that define what they mention."""
    names, count = {name, "*"}, 0
    while len(used := [s for s in statements if names & _defined(s)]) > count:
        count = len(used)
        names |= {node.id for s in used for node in ast.walk(s) if isinstance(node, ast.Name)}
    return used


def _defined(node: ast.AST) -> set[str]:
    """Return the module's names that a statement binds, or assigns into."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=alias):
            return {alias or name.partition(".")[0]}
        case ast.Name() | ast.Attribute() | ast.Subscript() if isinstance(node.ctx, ast.Store):
            return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return set().union(*map(_defined, ast.iter_child_nodes(node)))


def _imported_files(statements: list[ast.stmt], file: Path, root: Path) -> Iterator[Path]:
    """Yield the user's own files that these statements import; libraries are left out."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        folder, modules = root, [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else root
            modules = [node.module or "", *(f"{node.module or ''}.{name}" for name in modules)]
        for module in modules:
            path = folder.joinpath(*module.split("."))
            for found in (Path(f"{path}.py"), path / "__init__.py"):
                if found.is_file() and _is_users(found, file, root):
                    yield found


def _is_users(found: Path, importer: Path, root: Path) -> bool:
    package = found.relative_to(root).parts[0]
    if root.name in ("site-packages", "dist-packages"):
        return package == importer.relative_to(root).parts[0]
    return package not in ("fedgen_flwr", "clients", "strategies")
