"""The model allows what the libraries make certain, and refuses the rest."""

import pytest

from differential.generator import write_program
from differential.model import Model, RefusedError
from differential.programs import Machine
from support.processes import output_of


def with_array_in_use_on_a_side_stream(library="torch"):
    model = Model()
    model.allocate("old", library, "default", 64)
    model.fill(library, "default", "old", 1)
    model.synchronize_device()
    model.expect("torch1", "old", 1)
    return model


def make_array(model, library, stream):
    model.allocate("new", library, stream, 64)
    model.fill(library, stream, "new", 2)


@pytest.mark.parametrize(("library", "stream"), [("torch", "torch2"), ("cupy", "default")])
def test_freed_block_is_safe_from_other_streams_and_libraries(library, stream):
    model = with_array_in_use_on_a_side_stream()
    model.free("old", "default")
    make_array(model, library, stream)
    assert model.live["new"].value == 2


def test_freed_block_is_not_safe_from_its_own_stream_even_after_empty_cache():
    model = with_array_in_use_on_a_side_stream()
    model.free("old", "default")
    model.empty_cache("torch")
    with pytest.raises(RefusedError):
        make_array(model, "torch", "default")


def test_record_stream_protects_a_tensor_and_no_array_of_cupys():
    models = {library: with_array_in_use_on_a_side_stream(library) for library in ("torch", "cupy")}
    for model in models.values():
        model.record_stream("old", "torch1")
        model.free("old", "default")
    make_array(models["torch"], "torch", "default")
    with pytest.raises(RefusedError):
        make_array(models["cupy"], "cupy", "default")


def test_new_stream_may_inherit_the_blocks_of_a_destroyed_one():
    model = Model()
    model.create_stream("short1")
    make_array(model, "cupy", "short1")
    model.free("new", "short1")
    model.destroy_stream("short1")
    model.create_stream("short2")
    with pytest.raises(RefusedError):
        make_array(model, "cupy", "short2")


def test_graph_may_write_to_a_freed_array_until_its_library_empties_its_cache():
    model = with_array_in_use_on_a_side_stream()
    model.begin_capture("graph", "cupy", "cupy1")
    model.fill("cupy", "cupy1", "old", 3)
    model.end_capture("graph")
    model.free("old", "default")
    model.synchronize_device()
    make_array(model, "torch", "default")
    model.empty_cache("cupy")
    model.replay("graph", "default")
    assert model.live["new"].value is None  # It may lie where the freed array did.
    model.empty_cache("torch")
    with pytest.raises(RefusedError):
        model.replay("graph", "default")


def test_programs_make_every_call():
    calls = {step.call for seed in range(30) for step in write_program(seed)}
    assert calls == {name for name in vars(Machine) if not name.startswith("_")}


def test_seed_gives_the_same_program_in_every_process():
    source = """
        from differential.generator import write_program
        print([write_program(seed) for seed in range(100)])
    """
    assert output_of(source, PYTHONHASHSEED="1") == output_of(source, PYTHONHASHSEED="2")
