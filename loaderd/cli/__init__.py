"""The `loaderd` command.

Start with `main`, below. Each public module defines the subcommand of its name: `serve`, `status`, `top`, `inspect` and
`demo`. `_dashboard` draws the table for `status` and `top`, and `_inspection` does the work of `inspect`.
"""

from pkgutil import iter_modules, resolve_name
from typing import Any

import click

from loaderd.errors import LoaderError

# Each public module here defines the command of its own name.
_COMMANDS = [module.name for module in iter_modules(__path__) if not module.name.startswith("_")]


class _Commands(click.Group):
    """A click group that imports only the command that runs, so that the daemon does not load NumPy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(f"{__name__}.{cmd_name}:{cmd_name}") if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LoaderError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="loaderd")
def main() -> None:
    """Feed PyTorch and Keras from the files you already have, at the disk's speed."""
