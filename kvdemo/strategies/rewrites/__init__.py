"""Rewrites, one to a file."""
