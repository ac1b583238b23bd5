"""The daemon: it admits jobs, decides which worker fills which slot, and replaces workers that die.

It never reads a sample and loads no NumPy. Start with `server.Daemon`. A client's Fill passes through `request_socket`
(the ZeroMQ socket), `server`, `scheduler` (which picks a worker) and `supervisor` (which sends the Task), and the
worker's answer comes back the same way.

`private` and `shared_daemon` are the two entry points. `pool` and `fork_server_manager` start workers, `indexing` has
one build a job's index, and `budget` grants shared memory. `job_stats`, `metrics`, `logs` and `systemd` report.

`config` holds the settings, `job` the state of one loader, and `async_channel` the daemon's end of each Unix socket.
"""
