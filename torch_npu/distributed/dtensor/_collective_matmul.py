"""Products with a collective. On DTensors each is `x @ x2 + bias`, with placements of its own.

They need handlers, because DTensor would take their results' sizes for those of a whole tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from torch_npu._torch_private import OpOverload, make_contiguous_strides_for
from torch_npu._torch_private.dtensor import DTensorSpec, TensorMeta, redistribute_local_tensor
from torch_npu.distributed.dtensor._rules import REPLICATE, handler
from torch_npu.ops._common.check import invalid
from torch_npu.ops._matmul.collective_kernels import group_named

npu = torch.ops.npu


class _MeshDim:
    """The mesh dimension that the collective runs along. Along the others all is replicated."""

    def __init__(self, hcom: str, *tensors: Tensor | None) -> None:
        meshes = [getattr(each, "device_mesh", None) for each in tensors if each is not None]
        if meshes[0] is None or any(mesh != meshes[0] for mesh in meshes):
            raise invalid("hcom", "a product needs all its tensors to be DTensors of one mesh")
        self.mesh = meshes[0]
        ranks = torch.distributed.get_process_group_ranks
        along = [ranks(self.mesh.get_group(dim)) for dim in range(self.mesh.ndim)]
        wanted = ranks(group_named(hcom))
        if wanted not in along:
            raise invalid("hcom", f"the ranks {wanted} of {hcom!r} are no dimension of {self.mesh}")
        self.dim = along.index(wanted)

    def _spec(self, placement: Placement, meta: TensorMeta | None) -> DTensorSpec:
        placements = (placement if dim == self.dim else REPLICATE for dim in range(self.mesh.ndim))
        return DTensorSpec(self.mesh, tuple(placements), meta)

    def local(self, tensor: DTensor | None, placement: Placement) -> Tensor | None:
        if tensor is None:
            return None
        target = self._spec(placement, tensor._spec.tensor_meta)
        local, spec = tensor._local_tensor, tensor._spec
        if placement.is_partial() and spec.placements != target.placements:
            replica = self._spec(REPLICATE, spec.tensor_meta)  # Only that can become partial.
            local, spec = redistribute_local_tensor(local, spec, replica), replica
        return redistribute_local_tensor(local, spec, target)

    def wrap(self, local: Tensor, placement: Placement, *shape: int) -> DTensor:
        meta = TensorMeta(torch.Size(shape), make_contiguous_strides_for(shape), local.dtype)
        return DTensor(local, self._spec(placement, meta), requires_grad=False)


@handler(npu._all_gather_mm.default)
def _all_gather_mm(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, x2, bias, hcom, world_size = args
    mesh_dim = _MeshDim(hcom, x, x2, bias)
    if x.shape[0] % mesh_dim.mesh.size(mesh_dim.dim) != 0:
        problem = f"{x.shape[0]} rows cannot be split evenly among the ranks"
        raise invalid("npu_all_gather_base_mm", problem)
    by_columns = not x2.placements[mesh_dim.dim].is_replicate()
    columns, items = (Shard(1), Shard(0)) if by_columns else (REPLICATE, REPLICATE)
    tensors = map(mesh_dim.local, (x, x2, bias), (Shard(0), columns, items))
    result, gathered = op(*tensors, hcom, world_size)
    return (
        mesh_dim.wrap(result, columns, x.shape[0], x2.shape[1]),
        mesh_dim.wrap(gathered, REPLICATE, *x.shape),
    )


@handler(npu._mm_reduce_scatter.default)
def _mm_reduce_scatter(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, x2, bias, hcom, world_size = args
    mesh_dim = _MeshDim(hcom, x, x2, bias)
    tensors = map(mesh_dim.local, (x, x2, bias), (Shard(1), Shard(0), Partial()))
    return mesh_dim.wrap(op(*tensors, hcom, world_size), Shard(0), x.shape[0], x2.shape[1])


@handler(npu._mm_all_reduce.default)
def _mm_all_reduce(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, x2, bias, x3, hcom = args
    mesh_dim = _MeshDim(hcom, x, x2, bias, x3)
    placements = Shard(x.dim() - 1), Shard(0), Partial(), Partial()
    tensors = map(mesh_dim.local, (x, x2, bias, x3), placements)
    return mesh_dim.wrap(op(*tensors, hcom), REPLICATE, *x.shape[:-1], x2.shape[1])
