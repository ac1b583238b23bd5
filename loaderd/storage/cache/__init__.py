"""Keep copies of remote or slow files on a local disk, for all of a user's ranks, jobs and runs on this machine.

Start with `store.CachingStore`, which wraps another store, and `disk.DiskCache`, which holds the copies.
`file` is an open file, and `folder` makes and checks the cache's folder:

    <the user's folder>/v1-<uid>/
        0/ ... f/    the entries: one file for each stripe of one version of a file (`entries.py`)
        ledger       the bytes in use; its lock is held to add or evict entries (`ledger.py`, `eviction.py`)
        claims/      for each running job, the files that must not be evicted (`claims.py`)

An entry is counted, then created empty, then written from its start with the only bytes that its name allows. So
whenever a writer is killed, what it leaves is right as far as it goes, and readers need no lock.
"""
