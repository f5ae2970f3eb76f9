"""The verdict on a report: which lanes kept the answer. It needs no model."""
