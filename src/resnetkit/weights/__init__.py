"""Trained weights: our model file, the hub, and other libraries' key names."""
