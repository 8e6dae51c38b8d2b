"""Scoring of submissions, marks for a class, new competitions, and the upload to Kaggle."""
