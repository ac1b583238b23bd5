"""SIGKILL and SIGSTOP workers, fork servers, daemons and trainers at random, while the trainers check every byte.

Two trainers share a daemon, one has a private daemon, and one has a transform as well. A killed trainer resumes from
its checkpoint. Exits 1 on a wrong, lost or doubled sample, on a hang, and on anything left behind.
"""

import argparse
import ctypes
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from checked_job import BATCH, Service, Trainer, wait_for, write_data

PR_SET_CHILD_SUBREAPER = 36
WEIGHTS = {"worker": 60, "fork server": 8, "private daemon": 6, "shared daemon": 8, "trainer": 18}
BURST = 4  # faults between two checks that every trainer still advances
AIM_S = 0.2  # spent looking for a worker that is in the middle of a batch


class Run:
    def __init__(self, folder, seed, step_s):
        self.random, self.done = random.Random(seed), Counter()
        self.service = Service(folder)
        shared = ("--address", self.service.address)
        kinds = (shared, shared, (), ("--transform",))
        self.trainers = [Trainer(folder, 4 * seed + n, "--step-s", step_s, *kind) for n, kind in enumerate(kinds)]

    def strike(self):
        [role] = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        number = self.random.choice([signal.SIGKILL, signal.SIGSTOP])
        pause_s, pick = self.random.uniform(0, 0.3), self.random.random()
        if role in ("trainer", "shared daemon"):
            self._strike_own(self.trainers[int(pick * 4)] if role == "trainer" else self.service, number, pause_s)
        else:
            wait_for(lambda: self._strike_helper(role, number, pick), f"a {role} to exist")
            time.sleep(pause_s)
        self.done[role, number.name] += 1

    def settle(self):
        """Further than any read-ahead could carry them."""
        goals = [trainer.batches + 8 for trainer in self.trainers]
        wait_for(lambda: all(t.batches >= goal for t, goal in zip(self.trainers, goals, strict=True)), "the trainers")

    def finish(self):
        for trainer in self.trainers:
            trainer.end()
        wait_for(self._is_idle, "the daemon to free its jobs")
        self.service.process.terminate()
        if self.service.process.wait() or any(self.service.address.iterdir()):
            raise SystemExit("FAILED: the daemon did not stop cleanly")
        wait_for(lambda: not _living(psutil.Process()), "the last processes to end")

    def _is_idle(self):
        return (status := self.service.status()) and not status["jobs"] and not status["memory"]["used_bytes"]

    def _strike_own(self, victim, number, pause_s):
        """These are the ones that a person or a service manager would continue, or start again."""
        victim.process.send_signal(number)
        time.sleep(pause_s * (5 if number == signal.SIGSTOP else 1))
        if number == signal.SIGSTOP:
            victim.process.send_signal(signal.SIGCONT)
        else:
            victim.process.wait()
            victim.start()

    def _strike_helper(self, role, number, pick):
        """Nobody but loaderd looks after these."""
        with suppress(psutil.Error):
            if found := [process for process, its_role in self._helpers() if its_role == role]:
                victim, deadline = found[int(pick * len(found))], time.monotonic() + AIM_S
                while role == "worker" and victim.status() != psutil.STATUS_RUNNING and time.monotonic() < deadline:
                    time.sleep(0.001)
                victim.send_signal(number)
                return True
        return False

    def _helpers(self):
        for top in (self.service, *self.trainers):
            for child in _living(psutil.Process(top.process.pid)):
                is_daemon = "loaderd.daemon.private:main" in child.cmdline()
                if is_daemon:
                    yield child, "private daemon"
                for server in _living(child) if is_daemon else [child]:
                    yield server, "fork server"
                    yield from ((worker, "worker") for worker in _living(server))


def _living(parent):
    living = []
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            living += [child] * (child.status() != psutil.STATUS_ZOMBIE)
    return living


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--step-s", type=float, default=0.02, help="each trainer's time for a batch")
    options, began = parser.parse_args(), time.monotonic()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that no orphan escapes the last check
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        write_data(Path(folder, "data"))
        try:
            run = Run(Path(folder), options.seed, options.step_s)
            for count in range(options.faults):
                if count % BURST == 0:
                    run.settle()
                if count % 100 == 0:
                    print(f"{count} faults, {time.monotonic() - began:.0f} s", flush=True)
                run.strike()
            run.settle()
            run.finish()
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        if "internal error" in (log := Path(folder, "log").read_text()):
            raise SystemExit(f"FAILED: a daemon had an internal error:\n{log[log.index('internal error') :][:4000]}")
        for (role, name), count in sorted(run.done.items()):
            print(f"{count:5} {name} of a {role}")
        samples = BATCH * sum(trainer.batches for trainer in run.trainers)
        print(f"{options.faults} faults in {time.monotonic() - began:.0f} s; {samples:,} samples right; nothing left")


if __name__ == "__main__":
    main()
