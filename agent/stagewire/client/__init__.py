"""What runs inside a stage. It needs only msgspec."""
