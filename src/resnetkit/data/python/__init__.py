"""DATA that is a Python object. None of the libraries that make such objects is imported."""
