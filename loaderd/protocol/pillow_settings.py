"""The settings of Pillow that travel with an image field. No other name is ever set on a client's behalf."""

# The field's option that maps the names of changed settings to their values.
SETTINGS_OPTION = "pillow_settings"
# The field's option that lists the formats for which the program has registered a plugin, for error messages.
PLUGINS_OPTION = "pillow_plugins"

# Pillow's defaults, by "module.name" below PIL.
DEFAULTS = {
    "Image.MAX_IMAGE_PIXELS": 2**30 // 4 // 3,
    "ImageFile.LOAD_TRUNCATED_IMAGES": False,
    "PngImagePlugin.MAX_TEXT_CHUNK": 2**20,
    "PngImagePlugin.MAX_TEXT_MEMORY": 64 * 2**20,
    "TiffImagePlugin.READ_LIBTIFF": False,
    "GifImagePlugin.LOADING_STRATEGY": 0,
    "BmpImagePlugin.USE_RAW_ALPHA": False,
}
