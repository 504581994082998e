"""PIL's images, as their pixels. Imported only when one is met."""

from typing import Any

from PIL import Image

from stagewire.codec.extensions import Extension

_MOST_EMPTY_ROWS = 1 << 16
_PLAIN = str, bytes, int, float


def _from_image(image: Image.Image) -> list[Any]:
    """Of an animation, the current frame. Of `info`, what is plain, such as transparency."""
    try:
        pixels = image.tobytes()
    except (OSError, ValueError) as error:
        raise TypeError(f"is an image that cannot be read: {error}") from None
    palette = None
    if image.palette and image.mode in ("P", "PA"):
        palette = [image.palette.mode, bytes(image.getpalette(image.palette.mode) or ())]
    info = {
        key: item
        for key, item in image.info.items()
        if all(type(part) in _PLAIN for part in (item if type(item) is tuple else (item,)))
    }
    return [image.mode, image.size, pixels, palette, info]


def _to_image(parts: Any) -> Image.Image:
    match parts:
        case [str(mode), (int(width), int(height)), bytes(pixels), palette, dict(info)] if (
            width * height <= 8 * len(pixels) and height <= max(len(pixels), _MOST_EMPTY_ROWS)
        ):
            image = Image.frombytes(mode, (width, height), pixels)
            if palette is not None:
                image.putpalette(memoryview(palette[1]).tobytes(), palette[0])
            image.info = info
            return image
    raise ValueError("its size does not match its pixels")


EXTENSIONS = (Extension("PIL.Image", Image.Image, _from_image, _to_image),)
