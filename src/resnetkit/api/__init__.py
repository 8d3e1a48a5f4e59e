"""The public functions, one for each command. They wire the layers together, and never print or exit."""
