"""Label validation, scheme inference and duplicate detection."""
