"""The work that a visitor can start, and the order in which it is done."""
