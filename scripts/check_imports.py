"""Checks the import rules of docs/architecture.md: no directory of src/ uses a higher layer, and no files form a cycle."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# From the highest layer to the lowest.
LAYERS = [
    "cli", "report", "suite", "bisect", "comparison", "diagnosis", "replay", "source", "llama_cpp", "engine", "fault",
    "graph", "numerics", "gguf", "tap", "trace", "system",
]  # fmt: skip

ItemPath = tuple[str, ...]

COMMENT_OR_STRING = re.compile(r'//[^\n]*|r#".*?"#|\'\\?.\'|"(?:\\.|[^"\\])*"', re.DOTALL)
USE_DECLARATION = re.compile(r"\buse\s+([^;]+);")
QUALIFIED_PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def expand_use_tree(tree: str) -> Iterator[tuple[str, ItemPath]]:
    """Yields each name that a `use` declaration binds, with its path."""
    prefixes: list[ItemPath] = [()]
    for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
        path_text, _, alias = text.strip().partition(" as ")
        path = prefixes[-1] + tuple(filter(None, path_text.split("::")))
        if delimiter == "{":
            prefixes.append(path)
        elif path_text:
            path = path[:-1] if path[-1] == "self" else path
            yield alias or path[-1], path
        if delimiter == "}":
            prefixes.pop()


class Crate:
    """The modules of a source directory, with the paths that each one mentions."""

    def __init__(self, source_directory: Path) -> None:
        self.bindings: dict[ItemPath, dict[str, ItemPath]] = {}
        self.paths: dict[ItemPath, list[ItemPath]] = {}
        for file in source_directory.rglob("*.rs"):
            parts = file.relative_to(source_directory).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
            code = COMMENT_OR_STRING.sub("", file.read_text().partition("#[cfg(test)]")[0])
            uses = [use for tree in USE_DECLARATION.findall(code) for use in expand_use_tree(tree)]
            qualified = [tuple(path.split("::")) for path in QUALIFIED_PATH.findall(USE_DECLARATION.sub("", code))]
            self.bindings[module] = dict(uses)
            self.paths[module] = [path for _, path in uses] + qualified

    def resolve_path(self, module: ItemPath, path: ItemPath) -> ItemPath | None:
        """Returns the module that defines the item at `path`, following re-exports, or None for another crate."""
        for index, name in enumerate(path):
            binding = self.bindings[module].get(name)
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.bindings:
                module = (*module, name)
            elif binding is not None and binding[0] != name:
                return self.resolve_path(module, binding + path[index + 1 :])
            elif name != "self":
                return module if index > 0 else None
        return None

    def list_imports(self, module: ItemPath) -> set[ItemPath]:
        """Returns the other modules that define an item that `module` uses."""
        imports = (self.resolve_path(module, path) for path in self.paths[module])
        return {imported for imported in imports if imported and imported != module}


def list_violations(source_directory: Path) -> Iterator[str]:
    """Yields a message for each import from a higher layer, and for each import cycle."""
    crate = Crate(source_directory)
    imports = {module: crate.list_imports(module) for module in sorted(crate.paths) if module not in ((), ("main",))}
    for module, imported_modules in imports.items():
        if module[0] not in LAYERS:
            yield f"{'::'.join(module)} is in no layer"
            continue
        for imported in imported_modules:
            if imported[0] in LAYERS[: LAYERS.index(module[0])]:
                yield f"{'::'.join(module)} imports {'::'.join(imported)}, which is in a higher layer"
    while True:
        try:
            TopologicalSorter(imports).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            yield "import cycle: " + " -> ".join("::".join(module) for module in cycle)
            imports[cycle[0]].remove(cycle[1])


if __name__ == "__main__":
    sys.exit("\n".join(list_violations(Path(__file__).parent.parent / "src")) or None)
