"""Tables [layer, kv_head, …] over all of a model's layers, to and from one for each group of layers."""

from torch import Tensor

from kvdemo.schema.spec import LayerGroup, ModelSpec


def part_of(table: Tensor, group: LayerGroup) -> Tensor:
    """It may be a view or a copy."""
    return table if len(table) == len(group.layers) else table[list(group.layers), : group.spec.kv_heads]


def join(spec: ModelSpec, tables: list[Tensor]) -> Tensor:
    """Heads that a layer lacks get zeros."""
    if len(tables[0]) == len(spec.layers):
        return tables[0]
    whole = tables[0].new_zeros((len(spec.layers), spec.kv_heads, *tables[0].shape[2:]))
    for group, table in zip(spec.groups, tables, strict=True):
        whole[list(group.layers), : group.spec.kv_heads] = table
    return whole
