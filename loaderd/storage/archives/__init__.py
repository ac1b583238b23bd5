"""Treat a tar or zip file of any store as a folder.

Start with `store.ArchiveStore`, which follows paths into archives. `tar` and `zip` list an archive's members, which
gives its `directory`, and `listing` keeps that so that it is made only once. `file` is an open member. `members` and
`range_reader` serve a field's members by number, from the index and without any path.

`names` recognises archives and spells their members' names, `headers` reads between members, and `decompression`
expands a zip member.
"""
