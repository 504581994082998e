"""A real multi-node Kubernetes cluster in Linux namespaces, without Docker or a registry.

Each node is a kubelet, containerd and kube-proxy in namespaces of its own. It needs root and
cgroup v1, and leaves the machine as it found it:

- Its network has no route out. Its only door is the API server, forwarded to a loopback port.
- Its cgroups nest under the caller's.
- The kernel tunables that a kubelet would set host-wide are masked by private files.
- One PID namespace holds everything, so `down` ends exactly what `up` started.
"""
