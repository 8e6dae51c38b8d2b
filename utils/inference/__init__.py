"""Predict keypoints in images and videos with a finished run."""
