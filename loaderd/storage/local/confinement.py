"""The two names of `storage.confinement` that `loaderd.worker` imports from here."""

from loaderd.storage.confinement import confine, is_confined

__all__ = ["confine", "is_confined"]
