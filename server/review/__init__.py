"""A review: questions about single pixels, and the estimates that their answers give."""
