"""What is wrong with a data set, and which of its images are related.

`inspection` is the check that `check` and `train` run, and it finds copies through `duplicates`.
`twins` finds images that are related without being copies, through `histograms` and `alignment`.
`hashes` recognises the files that a model has learnt.
"""
