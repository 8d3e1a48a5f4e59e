"""Validated descriptions of an architecture, a model's card and a recipe. No torch."""
