"""Labelled images: reading them from any layout, checking, splitting and preparing them."""
