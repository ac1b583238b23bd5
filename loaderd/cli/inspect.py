"""`loaderd inspect`: describe the data under a path or a URL, and propose a declaration for it."""

import click

from loaderd.cli._inspection.report import report
from loaderd.cli._inspection.surveying.survey import survey
from loaderd.cli._locations import Location
from loaderd.errors import printable
from loaderd.storage.registry import reaching


@click.command()
@click.argument("path", type=Location(exists=True))
def inspect(path: str) -> None:
    """Show what a file, archive or folder holds, what is broken, and a declaration and Loader ready to paste.

    PATH may be a URL such as s3://bucket/data. Credentials then come from the environment.
    """
    with reaching(path):
        for line in report(survey(path)):
            click.echo(printable(line))
