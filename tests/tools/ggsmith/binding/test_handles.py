import gc
from pathlib import Path

import pytest

from ggsmith import Error
from ggsmith._binding.arrays import new_floats
from ggsmith._binding.handles import (
    ContextHandle,
    ContextOptions,
    Handle,
    Input,
    ModelHandle,
    PlacementHandle,
    PlacementOptions,
)

BATCH = [Input(token=5, sequence=0, wants_logits=True)] * 2


def context_on(model):
    placement = PlacementHandle(model, None, PlacementOptions(gpu_layers=0, device="CPU", overrides=""))
    options = ContextOptions(length=8, sequences=1, threads=1, key_type="f16", value_type="f16")
    return ContextHandle(model, placement, options)


@pytest.mark.parametrize("ending", ["closed", "dropped", "dropped in a cycle"])
def test_each_handle_is_freed_once_and_before_those_that_it_needs(ending):
    freed = []
    first = Handle("m.gguf", 1, freed.append)
    second = Handle("m.gguf", 2, freed.append, [first])
    third = Handle("m.gguf", 3, freed.append, [first, second])
    if ending == "closed":
        first.close()
        assert freed == [3, 2, 1]
    elif ending == "dropped in a cycle":
        first.cycle = third
    del first, second, third
    gc.collect()
    assert freed == [3, 2, 1]


def test_a_context_keeps_its_model_open_and_no_longer(tiny_as, tmp_path):
    (path := tmp_path / "own.gguf").write_bytes(tiny_as("f16").read_bytes())
    context = context_on(ModelHandle(path))
    context.eval(BATCH, logits := new_floats(2 * 448))
    assert any(logits) and str(path) in Path("/proc/self/maps").read_text()
    del context
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_context_is_closed_with_its_model(tiny_as):
    context = context_on(model := ModelHandle(tiny_as("f16")))
    model.close()
    with pytest.raises(Error, match="closed"):
        context.truncate(0, 0)


def test_too_little_room_for_logits_is_refused(tiny_as):
    with pytest.raises(ValueError, match="too small"):
        context_on(ModelHandle(tiny_as("f16"))).eval(BATCH, new_floats(2 * 448 - 1))
