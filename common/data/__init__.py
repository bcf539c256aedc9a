"""Images, masks, classes and their encodings."""
