"""Training, from a recipe to a finished run. The training loop is in loop.py."""
