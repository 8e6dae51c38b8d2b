"""The modules that the scripts and the library use."""
