"""What the ranks of one replica share: a queue that gives each every batch, and signals."""
