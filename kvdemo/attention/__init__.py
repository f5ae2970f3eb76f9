"""Attention as functions: over a context that is being read, and over a cache."""
