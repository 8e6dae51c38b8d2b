"""Readers and writers, with one module per file format. labels.py is the registry of the label readers."""
