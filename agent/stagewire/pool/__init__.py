"""How a pod's shared memory is divided and what is written in it. No I/O: any buffer will do."""
