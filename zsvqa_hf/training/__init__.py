"""Training a model and writing its run directory."""
