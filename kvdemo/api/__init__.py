"""The Python API: runs, batches, and caches that are kept."""
