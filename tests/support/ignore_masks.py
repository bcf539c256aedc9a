from PIL import Image


def write_ignore_mask(path, first_ignored_row=96):
    """Write a 192×128 ignore mask that is white from `first_ignored_row` to the bottom."""
    mask = Image.new("L", (192, 128))
    mask.paste(255, (0, first_ignored_row, 192, 128))
    mask.save(path)
    return path
