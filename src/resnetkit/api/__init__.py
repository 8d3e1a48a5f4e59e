"""The public functions, each in the file of its name.

They check their arguments and wire the layers below together. They never print or exit.
"""
