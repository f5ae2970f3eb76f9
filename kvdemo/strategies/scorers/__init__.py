"""Scorers, one to a file."""
