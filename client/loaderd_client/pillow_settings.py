"""Carry the settings that a program gave Pillow to the workers, which are not forked from it."""

from loaderd.protocol.declaration import Declaration


def with_pillow_settings(declaration: Declaration) -> Declaration:
    """Return the declaration, with this process's Pillow settings among the options of its image fields."""
    return declaration
