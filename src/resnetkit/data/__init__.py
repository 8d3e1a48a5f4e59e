"""Reading labelled images from any supported layout, checking them, and turning them into batches."""
