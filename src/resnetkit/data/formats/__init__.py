"""The layouts that DATA can have. Each only detects and parses; `catalogue.py` lists them."""
