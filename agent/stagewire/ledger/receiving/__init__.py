"""A receiver's end of one edge."""
