"""Loads models, writes their prompts, and runs their layers on one of two backends."""
