"""Generates synthetic street scenes with exact label masks, under several lighting and weather styles."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("sky", "building", "vegetation", "road", "sidewalk", "car", "truck", "person")
HEIGHT, WIDTH = 96, 160

Colour = tuple[float, float, float]
Box = tuple[float, float, float, float]
GroundPosition = tuple[float, float]
"""The offset from the centre line in road half-widths, and the proximity (0 at the horizon, 1 nearest)."""


@dataclass(frozen=True)
class Style:
    sky_colour: Colour
    illumination: Colour
    """The per-channel gain applied to every surface colour."""
    haze: float
    """The weight, from 0 to 1, with which the sky colour is blended into the most distant surfaces."""
    rain_streak_count: int = 0


STYLES = {
    "daylight": Style(sky_colour=(125, 175, 235), illumination=(1.0, 1.0, 0.95), haze=0.1),
    "dusk": Style(sky_colour=(215, 130, 105), illumination=(0.7, 0.52, 0.55), haze=0.15),
    "fog": Style(sky_colour=(195, 198, 202), illumination=(0.85, 0.87, 0.9), haze=0.7),
}
RAIN = "rain"


def _sample_style(style_name: str, rng: np.random.Generator) -> Style:
    """Return the named style. For RAIN, return a random convex combination of STYLES with rain streaks."""
    if style_name != RAIN:
        return STYLES[style_name]
    weights = rng.dirichlet([0.5] * len(STYLES))
    sky_colour = weights @ [style.sky_colour for style in STYLES.values()]
    illumination = weights @ [style.illumination for style in STYLES.values()]
    haze = weights @ [style.haze for style in STYLES.values()]
    return Style(tuple(sky_colour), tuple(illumination), float(haze), rain_streak_count=50)


class _Canvas:
    """Draws each shape on three layers: the image, the label mask and the distance map."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.layers = [Image.new(mode, (WIDTH, HEIGHT)) for mode in ("RGB", "L", "F")]
        self.horizon_y = rng.uniform(0.42, 0.55) * HEIGHT
        self.vanishing_x = rng.uniform(0.35, 0.65) * WIDTH

    def project_position(self, position: GroundPosition) -> tuple[float, float]:
        """Return the pixel coordinates (x, y) of a position on the ground plane."""
        lateral_offset, proximity = position
        x = self.vanishing_x + proximity * (WIDTH * (0.5 + 0.42 * lateral_offset) - self.vanishing_x)
        return x, self.horizon_y + proximity * (HEIGHT - self.horizon_y)

    def jitter_colour(self, colour: Colour, std: float) -> Colour:
        """Add Gaussian noise to `colour`: `std` for the brightness, and `std / 2` for each channel."""
        red, green, blue = np.add(colour, self.rng.normal(0, std) + self.rng.normal(0, std / 2, 3))
        return red, green, blue

    def draw_shape(
        self, shape: str, points: object, class_name: str, colour: Colour, proximity: float
    ) -> None:
        """Draw on every layer with the ImageDraw method that `shape` names."""
        rgb = tuple(int(np.clip(channel, 0, 255)) for channel in colour)
        fills = (rgb, CLASSES.index(class_name), 1 - proximity)
        for layer, fill in zip(self.layers, fills, strict=True):
            getattr(ImageDraw.Draw(layer), shape)(points, fill=fill)

    def draw_part(
        self, shape: str, box: Box, position: GroundPosition, class_name: str, colour: Colour
    ) -> None:
        """Draw one part of the object at `position`.

        `box` is (left, top, right, bottom) in pixels from the object's base at proximity 1, with y upwards.
        """
        x, y = self.project_position(position)
        proximity = position[1]
        left, top, right, bottom = (proximity * offset for offset in box)
        self.draw_shape(shape, (x + left, y - top, x + right, y - bottom), class_name, colour, proximity)


def _draw_street(canvas: _Canvas) -> None:
    bands = [("vegetation", (85, 120, 60), 99), ("sidewalk", (165, 155, 145), 1.7), ("road", (90, 90, 95), 1)]
    for class_name, base_colour, half_width in bands:
        colour = canvas.jitter_colour(base_colour, 8)
        for far_edge in np.arange(0, 1, 0.1):
            near_edge = far_edge + 0.1
            corners = [
                (-half_width, far_edge),
                (half_width, far_edge),
                (half_width, near_edge),
                (-half_width, near_edge),
            ]
            points = [canvas.project_position(corner) for corner in corners]
            canvas.draw_shape("polygon", points, class_name, colour, far_edge)
    for far_edge in np.arange(0.1, 1, 0.25):  # the dashed centre line
        near_edge = far_edge + 0.12
        corners = [(-0.03, far_edge), (0.03, far_edge), (0.03, near_edge), (-0.03, near_edge)]
        points = [canvas.project_position(corner) for corner in corners]
        canvas.draw_shape("polygon", points, "road", (225, 225, 215), far_edge)


def _draw_building(canvas: _Canvas, side: int, proximity: float) -> None:
    position = (side * 2.5, proximity)
    height = canvas.rng.uniform(90, 190)
    wall_colour = canvas.jitter_colour((165, 125, 105), 22)
    canvas.draw_part("rectangle", (-50, height, 50, 0), position, "building", wall_colour)
    for top in np.arange(30, height - 5, 32):
        for left in (-40, -9, 22):
            canvas.draw_part(
                "rectangle", (left, top, left + 16, top - 14), position, "building", (60, 70, 90)
            )


def _draw_tree(canvas: _Canvas, side: int, proximity: float) -> None:
    position = (side * 1.85, proximity)
    canvas.draw_part("rectangle", (-3, 45, 3, 0), position, "vegetation", (80, 60, 40))
    for x, y in canvas.rng.normal((0, 62), 11, (7, 2)):
        leaf_colour = canvas.jitter_colour((60, 120, 55), 12)
        canvas.draw_part("ellipse", (x - 16, y + 16, x + 16, y - 16), position, "vegetation", leaf_colour)


def _draw_vehicle(canvas: _Canvas, side: int, proximity: float) -> None:
    position = (side * canvas.rng.uniform(0.3, 0.65), proximity)
    class_name = "truck" if canvas.rng.random() < 0.25 else "car"
    height = 52 if class_name == "truck" else 33
    base_colour = [(175, 45, 45), (45, 75, 170), (205, 180, 60)][canvas.rng.integers(3)]
    body_colour = canvas.jitter_colour(base_colour, 14)
    canvas.draw_part("rectangle", (-23, 20, 23, 4), position, class_name, body_colour)
    canvas.draw_part("rectangle", (-18, height, 18, 18), position, class_name, body_colour)
    canvas.draw_part("rectangle", (-14, height - 3, 14, height - 12), position, class_name, (45, 55, 70))
    for left in (-21, 11):
        canvas.draw_part("rectangle", (left, 6, left + 10, 0), position, class_name, (25, 25, 25))


def _draw_person(canvas: _Canvas, side: int, proximity: float) -> None:
    position = (side * canvas.rng.uniform(1.05, 1.4), proximity)
    canvas.draw_part("rectangle", (-6, 22, 6, 0), position, "person", (45, 45, 75))
    torso_colour = canvas.jitter_colour((190, 90, 170), 20)
    canvas.draw_part("rectangle", (-9, 42, 9, 20), position, "person", torso_colour)
    canvas.draw_part("ellipse", (-6, 54, 6, 42), position, "person", (220, 175, 145))


def generate_street_scene(style_name: str, rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Return an RGB image and its label mask (HEIGHT, WIDTH) of indices into CLASSES."""
    style = _sample_style(style_name, rng)
    canvas = _Canvas(rng)
    _draw_street(canvas)
    object_types = [
        (_draw_building, 7, 0.12, 0.55),
        (_draw_tree, 4, 0.2, 0.65),
        (_draw_vehicle, 3, 0.3, 0.95),
        (_draw_person, 3, 0.45, 0.85),
    ]
    objects = [
        (rng.uniform(min_proximity, max_proximity), draw_object)
        for draw_object, object_count, min_proximity, max_proximity in object_types
        for _ in range(object_count)
    ]
    for proximity, draw_object in sorted(objects, key=lambda scene_object: scene_object[0]):
        draw_object(canvas, int(rng.choice([-1, 1])), proximity)

    surface_colours, mask, distance_map = (np.array(layer) for layer in canvas.layers)
    sky_colour = np.array(canvas.jitter_colour(style.sky_colour, 12))
    illumination = np.array(style.illumination) * rng.uniform(0.8, 1.2) * rng.uniform(0.93, 1.07, 3)
    haze_map = style.haze * rng.uniform(0.7, 1.2) * distance_map
    sky_weight = np.where(mask == CLASSES.index("sky"), 1, haze_map)[..., None]
    noise = rng.normal(0, 4, surface_colours.shape)
    pixels = surface_colours * illumination * (1 - sky_weight) + sky_colour * sky_weight + noise
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image_draw = ImageDraw.Draw(image, "RGBA")
    for x, y in rng.uniform(0, (WIDTH, HEIGHT), (style.rain_streak_count, 2)):
        image_draw.line((x, y, x - 2, y + 8), fill=(210, 215, 230, 70))
    return image, mask
