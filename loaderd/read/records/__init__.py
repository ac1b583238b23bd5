"""Read fields whose samples are records, which differ in size.

`gather` gets their bytes, `values` makes the value of one, and `batch` reads all of a batch's at once.
`whole_files` lets small members of archives count as records.
"""
