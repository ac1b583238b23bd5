"""What every process needs from Linux and from its environment. Nothing here knows about datasets or messages.

Start with `limits` for the memory and CPUs that a process may use, and `shortage` for what happens when they run out.
`ranks` finds a process's place in a distributed run, `rendezvous` lets a node's ranks share memory, and `pooled_limit`
adds up their parts of it. `memfd`, `mapping`, `heap`, `mounts`, `locks`, `processes` and `descriptors` wrap system
calls. `environment`, `paths`, `sizes` and `extras` read variables, paths, byte sizes and optional libraries. `causes`
follows an exception back, `usage` reads what the kernel counts for a process, and `cache_files` saves scans for later.
"""
