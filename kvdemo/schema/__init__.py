"""Requests, reports and the registry of strategies."""
