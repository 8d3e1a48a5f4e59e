"""The steps that take any format's records to a `Dataset`. `assembly.py` runs them in order."""
