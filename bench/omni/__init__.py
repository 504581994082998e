"""vLLM-Omni's own callers, over our connector and over two of its own."""
