"""`loaderd inspect`: describe the data under a path, and propose a declaration for it."""

import click

from loaderd.cli._inspection.report import report
from loaderd.cli._inspection.survey import survey
from loaderd.errors import printable


@click.command()
@click.argument("path", type=click.Path(exists=True))
def inspect(path: str) -> None:
    """Show what a file, archive or folder holds, what is broken, and a declaration ready to paste."""
    for line in report(survey(path)):
        click.echo(printable(line))
