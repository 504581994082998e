"""Coverage-guided fuzzing of every parser that Stagewire has. Run as `make fuzz`."""
