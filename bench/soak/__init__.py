"""Minutes of traffic under seeded faults, reckoned from the programs' own logs: `make soak`."""
