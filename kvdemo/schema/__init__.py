"""Plain records, and their checks. Building one reads no file and imports no torch."""

from kvdemo.schema import catalogue as catalogue  # registers the built-in strategies, ahead of any plug-in's
