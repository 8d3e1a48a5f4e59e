"""Running a model: the optimised copy of its network, and passes over many images."""
