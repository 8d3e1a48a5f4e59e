"""Files for people to read: self-contained HTML pages, and the list of what `check` read.

They render results and compute no metric. `render` has the pages of runs, studies and searches,
whose charts are in `plots` and `study_plots`. `samples` and `items` serve `check`.
Every page is filled through `templating`.
"""
