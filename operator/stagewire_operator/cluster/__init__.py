"""The executor for Kubernetes. Run as `python -m stagewire_operator.cluster`."""
