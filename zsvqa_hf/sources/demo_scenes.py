"""The attributes of a demo scene, and their rendering as an image."""

from dataclasses import dataclass

from PIL import Image, ImageDraw

IMAGE_SIZE = 224

BACKGROUNDS = {  # sky color and ground color
    "beach": ("#bfe6ff", "#f3dfa2"),
    "meadow": ("#e2f3ff", "#a9d98e"),
    "street": ("#d9d9e3", "#9a9aa2"),
    "desert": ("#ffe0c2", "#e0a96d"),
}
SHAPES = {"circle": (32, 0), "square": (4, 0), "triangle": (3, 0), "diamond": (4, 45)}  # vertex count, rotation
COLORS = ("red", "blue", "green", "yellow", "black", "purple", "orange", "brown", "pink", "teal", "maroon", "navy")
PATTERNS = ("solid", "hollow", "striped")
MOODS = ("happy", "sad")
ACTIVITIES = {  # offsets of the right hand and foot from the body's center; the left limbs are mirrored
    "standing": ((10, 14), (5, 44)),
    "jumping": ((30, -34), (28, 32)),
    "stretching": ((36, -10), (14, 44)),
}
BALLS = {"tennis": ("greenyellow", 9), "soccer": ("white", 16), "basketball": ("darkorange", 20)}


@dataclass(frozen=True, kw_only=True)
class Scene:
    """The attributes that determine an image and the answers to its questions."""

    background: str
    shape: str
    color: str
    pattern: str
    shape_count: int
    mood: str
    activity: str
    sport: str
    person_on_left: bool


def draw_scene(scene: Scene) -> Image.Image:
    """Render `scene` as a square RGB image."""
    sky, ground = BACKGROUNDS[scene.background]
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), sky)
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, 150, IMAGE_SIZE, IMAGE_SIZE), ground)
    _draw_shapes(canvas, scene, sky)
    _draw_person(canvas, scene, x=46, y=170)
    color, radius = BALLS[scene.sport]
    canvas.circle((112, 192), radius, color, "black", 2)
    return image if scene.person_on_left else image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def _draw_shapes(canvas: ImageDraw.ImageDraw, scene: Scene, sky: str) -> None:
    vertex_count, rotation = SHAPES[scene.shape]
    for index in range(scene.shape_count):
        bounding_circle = (IMAGE_SIZE * (2 * index + 1) // (2 * scene.shape_count), 44, 27)
        canvas.regular_polygon(
            bounding_circle, vertex_count, rotation, None if scene.pattern == "hollow" else scene.color, scene.color, 6
        )
    if scene.pattern == "striped":
        for y in range(20, 72, 10):
            canvas.line((0, y, IMAGE_SIZE, y), sky, 3)


def _draw_person(canvas: ImageDraw.ImageDraw, scene: Scene, *, x: int, y: int) -> None:
    (hand_x, hand_y), (foot_x, foot_y) = ACTIVITIES[scene.activity]
    canvas.line((x, y - 30, x, y + 14), "black", 4)
    for sign in (-1, 1):
        canvas.line((x, y - 10, x + sign * hand_x, y + hand_y), "black", 4)
        canvas.line((x, y + 14, x + sign * foot_x, y + foot_y), "black", 4)
    is_happy = scene.mood == "happy"
    canvas.circle((x, y - 52), 24, "gold" if is_happy else "lightsteelblue", "black", 2)
    for sign in (-1, 1):
        canvas.circle((x + sign * 9, y - 60), 3, "black")
    mouth = (x - 13, y - 58, x + 13, y - 36) if is_happy else (x - 13, y - 47, x + 13, y - 25)
    canvas.arc(mouth, *((20, 160) if is_happy else (200, 340)), "black", 3)
