"""Data sets, read as cases."""
