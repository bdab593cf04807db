import ast
from pathlib import Path

import gpuheap
from gpuheap import _core


def names_in(body):
    declared = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    constants = [node for node in body if isinstance(node, ast.AnnAssign)]
    names = {node.name: node for node in declared} | {node.target.id: node for node in constants}
    return {name: node for name, node in names.items() if not only_for_type_checks(node)}


def only_for_type_checks(node):
    decorators = map(ast.unparse, getattr(node, "decorator_list", []))
    return "type_check_only" in decorators or "TypeAlias" in ast.unparse(node).split("=")[0]


def test_stub_declares_exactly_what_the_extension_has():
    stub = names_in(ast.parse(Path(gpuheap.__file__).with_name("_core.pyi").read_text()).body)
    assert set(stub) == {name for name in vars(_core) if not name.startswith("__")}
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            declared, members = set(names_in(node.body)), set(vars(getattr(_core, name)))
            # Before Python 3.12 the buffer protocol has no name.
            assert declared - {"__buffer__"} <= members, name
            assert {member for member in members - declared if "__" not in member} == set(), name
