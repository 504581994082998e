"""The operator's end of the control channel, for both executors."""
