"""What the prediction server and the labelling page share."""
