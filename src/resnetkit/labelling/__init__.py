"""The page on which people label their photos, and the head that suggests the labels."""
