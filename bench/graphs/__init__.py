"""Asking all of a stage's replicas, and naming a type."""
