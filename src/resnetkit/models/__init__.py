"""The one network definition: a spec becomes a stem, named stages and a head."""
