"""Read still images through Pillow.

Start with `source.ImageSource`. `jpeg` is the faster decoder of fields with image operations. `samples` knows where
Pillow's values are not the stored ones, `tiff` has what is particular to TIFF, `orientation` finds the EXIF
orientation, and `settings` applies a program's settings.
"""

from loaderd.system.extras import require

require("PIL", extra="image")
