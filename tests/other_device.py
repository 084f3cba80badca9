"""The meta device as a stand-in for a GPU, on a machine that has none."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_TRANSFERS = (aten._to_copy.default, aten.copy_.default)


class OtherDevice(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does. Reading from the device gives ones, and counts as a wait."""

    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args[:1] if func is aten.index.Tensor else args, kwargs))
        devices = {
            leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor) and (leaf.ndim or leaf.is_meta)
        }
        assert len(devices) < 2 or func in _TRANSFERS, f"{func} mixes {devices}"
        is_meta = "meta" in devices or kwargs.get("device") == torch.device("meta")
        assert not (is_meta and kwargs.get("generator")), f"{func} has a CPU generator"
        if func is aten.index.Tensor and args[0].is_cpu:
            assert not any(index.is_meta for index in args[1] if index is not None), (
                "a CPU tensor has indices on the device"
            )
        if "meta" in devices:
            if func is aten._local_scalar_dense.default or func is aten.equal.default:
                self.waits += 1
                return False if func is aten.equal.default else torch.ones((), dtype=args[0].dtype).item()
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                self.waits += 1
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            if func is aten.index.Tensor and args[1][0] is not None and args[1][0].dtype == torch.bool:
                self.waits += 1
                return args[0].clone()
        return func(*args, **kwargs)
