import ast
from pathlib import Path

import gpuheap
from gpuheap import _core


def names_in(body):
    declared = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: node for node in declared if node.name != "_HasCudaStream"}


def test_stub_declares_exactly_what_the_extension_has():
    stub = names_in(ast.parse(Path(gpuheap.__file__).with_name("_core.pyi").read_text()).body)
    assert set(stub) == {name for name in vars(_core) if not name.startswith("__")}
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            declared, members = set(names_in(node.body)), set(vars(getattr(_core, name)))
            assert declared <= members, name
            assert {member for member in members - declared if "__" not in member} == set(), name
