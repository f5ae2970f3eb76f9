"""An evaluation's results as files."""
