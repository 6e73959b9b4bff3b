"""No module imports itself by way of others, not even within a function or for type checking alone."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import fd_loader


def check_no_circle(package):
    names = {path: ".".join(path.relative_to(package.parent).with_suffix("").parts) for path in package.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in names.values()}
    graph = TopologicalSorter()
    for path, name in names.items():
        for node in ast.walk(ast.parse(path.read_text())):
            imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                imported = [member if member in modules else node.module for member in members]
            graph.add(name.removesuffix(".__init__"), *imported)
    graph.prepare()


def test_the_package_has_no_circle():
    check_no_circle(Path(fd_loader.__file__).parent)


@pytest.mark.parametrize("line", ["def f(): from p import a", "if TYPE_CHECKING: from p.a import x", "import p.a"])
def test_a_circle_is_found(tmp_path, line):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p.b import f")
    (package / "b.py").write_text(line)
    with pytest.raises(CycleError):
        check_no_circle(package)
