"""Errors, options, events and files. Nothing here knows a model or a data set."""
