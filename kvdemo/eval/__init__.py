"""Scores strategies on many questions."""
