"""Atomic writes, the output manifest, CSV tables and archives."""
