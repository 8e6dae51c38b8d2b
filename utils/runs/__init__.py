"""Run directories, devices, and the backends that execute a trained model."""
