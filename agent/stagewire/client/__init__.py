"""What runs inside a stage. It needs only msgspec and starts no thread."""
