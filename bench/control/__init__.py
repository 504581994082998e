"""The control plane's figures, each on a throwaway namespace cluster."""
