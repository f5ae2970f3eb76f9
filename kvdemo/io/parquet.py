"""Parquet tables."""

from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.io.text import check_size

MAGIC = b"PAR1"


def parquet_rows(data: bytes, name: object, limit: int) -> list[dict[str, Any]]:
    """`limit` is on its bytes once they are unpacked."""
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_size(sum(group.total_byte_size for group in groups), f"Unpacked, {name}", limit)
        return file.read().to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise RequestError(
            f"{name} is a Parquet file that is cut short or damaged: {brief(str(error), 120)}."
        ) from None
