"""Average faces and morphs."""
