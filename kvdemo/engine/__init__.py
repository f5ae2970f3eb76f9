"""Prefill, decoding and batching."""
