"""Families that transformers has no class for, read into one that it has."""
