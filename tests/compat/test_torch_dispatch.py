"""Checks each use of torch's private APIs for tensor subclasses against the installed torch."""

import torch

from nemo_rl_lite.utils.compat.torch_dispatch import StoragelessTensor, changes_arguments, find_nested, map_nested


def test_storageless_tensor():
    class Named(StoragelessTensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
            return torch.tensor(float(operator is torch.ops.aten.sum.default))

    tensor = Named.like(torch.empty(1 << 20, 1 << 20, device="meta").T)
    assert (tensor.device.type, tensor.stride()) == ("cpu", (1, 1 << 20))
    assert type(tensor.sum()) is torch.Tensor
    assert tensor.sum() == 1


def test_changes_arguments():
    assert changes_arguments(torch.ops.aten.mul_.Tensor)
    assert not changes_arguments(torch.ops.aten.mul.Tensor)


def test_nested_values():
    nested = ([1, "a"], {"key": 2})
    assert find_nested(int, nested) == [1, 2]
    assert map_nested(int, str, nested) == (["1", "a"], {"key": "2"})
