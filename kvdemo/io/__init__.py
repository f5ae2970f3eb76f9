"""Readers for the files that people bring, as they really save them. No torch here."""
