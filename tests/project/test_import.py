"""`import gpuheap` is quick because of what it leaves out. benchmarks/import_speed.py times it."""

import pytest

from support.processes import output_of, python

HEAVY = {"json", "numpy", "pathlib", "pyarrow", "rich", "subprocess", "torch", "typer"}


def loaded_by(statement):
    program = f"import sys; old = set(sys.modules); {statement}; print(*sys.modules.keys() - old)"
    return set(output_of(program).split())


def test_import_loads_the_core_and_nothing_heavy():
    loaded = loaded_by("import gpuheap")
    own = {name for name in loaded if name.startswith("gpuheap.")}
    packages = {"gpuheap._base", "gpuheap._memory"}
    assert own - packages == {
        "gpuheap._base.forks",
        "gpuheap._core",
        "gpuheap._memory.pressure",
        "gpuheap.errors",
    }
    assert loaded & {*HEAVY, "re", "typing"} == set()


def test_public_names_load_nothing_heavy():
    loaded = loaded_by("from gpuheap import *")
    assert "gpuheap._memory.heaps" in loaded
    assert loaded & HEAVY == set()


@pytest.mark.parametrize("name", ["Heap", "record", "load_ipython_extension"])
def test_any_name_may_be_the_first_that_is_used(name):
    program = f"""
        import gpuheap
        print(set(gpuheap.__all__) - set(dir(gpuheap)), hasattr(gpuheap, "absent"))
        print(gpuheap.{name}.__name__)
    """
    assert output_of(program).split() == ["set()", "False", name]


def test_malloc_alone_gets_the_collector_and_an_explanation():
    program = """
        import gc, gpuheap
        class Cycle:
            def __init__(self):
                self.ptr, self.itself = gpuheap.malloc(6 << 20), self
            def __del__(self):
                gpuheap.free(self.ptr)
        gc.set_threshold(10**9)  # Only a shortage runs the collector.
        Cycle()
        gpuheap.malloc(6 << 20)
        print("collected")
        gpuheap.malloc(6 << 20)
    """
    result = python(program, GPUHEAP_DRIVER="host", GPUHEAP_LIMIT="8MiB")
    assert result.stdout == "collected\n"
    assert "The device's 80.0 GiB:" in result.stderr
