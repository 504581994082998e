"""Memory for an engine to register, on the host or an accelerator, and moving tensors there."""
