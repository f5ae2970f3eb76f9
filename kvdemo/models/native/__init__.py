"""A lean decoder, and the families that fit it."""
