"""Parquet tables."""

import io
import sys
from typing import Any

MAGIC = b"PAR1"


def parquet_rows(data: bytes, name: str) -> list[dict[str, Any]]:
    """A few rows are unpacked at a time, and equal texts are held once: many questions may share a long context."""
    from pyarrow import parquet

    return [
        {column: sys.intern(cell) if isinstance(cell, str) else cell for column, cell in row.items()}
        for batch in parquet.ParquetFile(io.BytesIO(data)).iter_batches(batch_size=32)
        for row in batch.to_pylist()
    ]
