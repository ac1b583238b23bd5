"""Describe, slice and cast stored arrays, whatever their file format.

Start with `layout`, which describes an array without reading it. `lazy` applies NumPy indexing before anything is read,
`extents` works out the byte ranges of a region, `resampling` crops and resizes images, `cf_packing` applies netCDF's
scale and offset, and `casting` converts values to what users receive. `ragged` holds arrays that differ in length.
"""
