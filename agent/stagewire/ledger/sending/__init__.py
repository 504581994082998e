"""A sender's end of one edge."""
