"""Finding out whether an engine works here: in a pod as it starts, or by hand on any machine."""
