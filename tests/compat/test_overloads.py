import torch

from stepgraph._compat import overloads

aten = torch.ops.aten


def test_names_and_parameters():
    assert overloads.overload_name(aten.add.Tensor) == "Tensor"
    assert overloads.overload_name(aten.relu.default) == "default"
    found = [(p.name, p.kwarg_only, p.default_value) for p in overloads.parameters(aten.add.Tensor)]
    assert found == [("self", False, None), ("other", False, None), ("alpha", True, 1)]


def test_writes_and_built_ins_are_told_from_what_computes_tensors():
    assert overloads.is_mutable(aten.add_.Tensor) and not overloads.is_mutable(aten.add.Tensor)
    assert overloads.only_computes_tensors(aten.add.Tensor)
    others = (aten.add.out, aten.add.int, aten.equal.default)
    assert not any(map(overloads.only_computes_tensors, others))
