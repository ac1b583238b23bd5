"""Read audio files.

Start with `source.AudioSource`. `lengths` catches the truncated files and stale headers that libsndfile accepts.
"""
