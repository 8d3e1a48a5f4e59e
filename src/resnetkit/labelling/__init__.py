"""The page of `resnet label`, on which people label their photos with the help of suggestions.

server.py       the routes that the scripts in page/ call
session.py      what the page is shown, put together from the rest
photos.py       the photos in the folder
decisions.py    the user's labels and classes, which table.py keeps in a CSV file
earlier_run.py  the labels and likely label errors of a run given as --model
features.py     the photos' features, computed in the background
suggestions.py  the head that suggests labels from those features
ordering.py     which photos come next, and the estimate of accuracy
"""
