"""Record a release by running its code: `python -m tests.compat.record NAME COMMIT`."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import click

from . import exports, jobs, messages, states, surface
from .daemons import serving
from .releases import Release, check_imported_from, git, python, unpack
from .sources import write_files

_PROGRAM = "import sys; from compat.record import write_recording; write_recording(*sys.argv[1:])"


def write_recording(name, scratch, stored_only):
    """Write the topics. This process, and the daemon that it starts, import the checkout in `scratch`."""
    release, root = Release(name), write_files(Path(scratch))
    release.write("states", states.record(root))
    release.write("exports", exports.record(root, release.folder / "exports"))
    if not stored_only:
        _write_interfaces(release, root, scratch)
    check_imported_from(Path(scratch, "code"))


def _write_interfaces(release, root, scratch):
    release.write("messages", messages.record())
    release.write("api", {label: surface.describe(root, label) for label in surface.OBJECTS})
    release.write("commands", surface.commands())
    with serving(root, Path(scratch)) as daemon:
        release.write("jobs", {job: jobs.overhear(daemon, job) for job in jobs.JOBS})
        reports = {"status": surface.key_paths(daemon.status()), "metrics": surface.metrics(daemon.metrics())}
    release.write("daemon", reports | {"limits": messages.limits()})


@click.command()
@click.argument("name")
@click.argument("commit")
@click.option("--stored-only", is_flag=True, help="Record only states and exports, as for a new version of those.")
def main(name, commit, stored_only):
    """Store what the code at COMMIT saves, sends and offers, as the release NAME."""
    release = Release(name)
    if release.folder.exists():
        raise click.ClickException(f"{release.folder} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory() as scratch:
        unpack(commit, checkout := Path(scratch, "code"))
        command = python("-c", _PROGRAM, name, scratch, "yes" * stored_only, checkout=checkout)
        command["env"] |= {"XDG_CACHE_HOME": scratch, "KERAS_BACKEND": "torch"}
        release.folder.mkdir(parents=True)
        try:
            subprocess.run(**command, check=True)
        except BaseException:
            shutil.rmtree(release.folder)
            raise
    if not stored_only:
        (release.folder / "commit").write_bytes(git("rev-parse", f"{commit}^{{commit}}"))


if __name__ == "__main__":
    main()
