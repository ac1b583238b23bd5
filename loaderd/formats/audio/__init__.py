"""Read audio files.

Start with `source.AudioSource`. `length_check` catches the truncated files and stale headers that libsndfile accepts.
`mended_file` shows it a corrected header.
"""
