"""The course report. outline.py defines its sections."""
