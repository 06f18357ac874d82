"""Trace files -> cached columns."""
