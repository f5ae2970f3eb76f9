"""Tables [layer, kv_head, …] over all of a model's layers, to and from one for each group of layers."""

from torch import Tensor

from kvdemo.cache.transfer import upload
from kvdemo.schema.spec import LayerGroup, ModelSpec


def part_of(table: Tensor, group: LayerGroup) -> Tensor:
    """It may be a view or a copy."""
    return (
        table if len(table) == len(group.layers) else table[upload(group.layers, table.device), : group.spec.kv_heads]
    )


def join(spec: ModelSpec, tables: list[Tensor]) -> Tensor:
    """Each table is […, layer, kv_head, position]. Heads that a layer lacks get zeros."""
    if tables[0].shape[-3] == len(spec.layers):
        return tables[0]
    whole = tables[0].new_zeros((*tables[0].shape[:-3], len(spec.layers), spec.kv_heads, tables[0].shape[-1]))
    for group, table in zip(spec.groups, tables, strict=True):
        whole[..., : group.spec.kv_heads, :].index_copy_(-3, upload(group.layers, table.device), table)
    return whole
