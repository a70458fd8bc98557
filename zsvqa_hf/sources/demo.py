"""A small synthetic corpus in TDIUC's layout: all 12 types, drawings that decide the answers, a long tail of words."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from zsvqa_hf.io.files import get_cache_directory, lock_path
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import write_json
from zsvqa_hf.sources.vqa_json import FILES, SYNTHETIC_MARK

SIZE = 224

PLACES = {  # sky and ground
    "beach": ("#bfe6ff", "#f3dfa2"),
    "meadow": ("#e2f3ff", "#a9d98e"),
    "street": ("#d9d9e3", "#9a9aa2"),
    "desert": ("#ffe0c2", "#e0a96d"),
}
SHAPES = {"circle": (32, 0), "square": (4, 0), "triangle": (3, 0), "diamond": (4, 45)}  # corners and rotation
COLORS = ("red", "blue", "green", "yellow", "black", "purple", "orange", "brown", "pink", "teal", "maroon", "navy")
PATTERNS = ("solid", "hollow", "striped")
MOODS = ("happy", "sad")
ACTIVITIES = {  # the hand and the foot, from the middle of the body; the other side mirrors them
    "standing": ((10, 14), (5, 44)),
    "jumping": ((30, -34), (28, 32)),
    "stretching": ((36, -10), (14, 44)),
}
BALLS = {"tennis": ("greenyellow", 9), "soccer": ("white", 16), "basketball": ("darkorange", 20)}
TOOLS = {  # strokes
    "ladder": [(0, 0, 0, 56), (22, 0, 22, 56), (0, 10, 22, 10), (0, 28, 22, 28), (0, 46, 22, 46)],
    "chair": [(0, 6, 0, 56), (0, 34, 26, 34), (26, 34, 26, 56)],
    "table": [(-6, 28, 34, 28), (0, 28, 0, 56), (28, 28, 28, 56)],
}


@dataclass(frozen=True, kw_only=True)
class Scene:
    place: str
    shape: str
    color: str
    pattern: str
    count: int
    mood: str
    activity: str
    sport: str
    tool: str
    person_on_left: bool


def draw(scene: Scene) -> Image.Image:
    sky, ground = PLACES[scene.place]
    image = Image.new("RGB", (SIZE, SIZE), sky)
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 150, SIZE, SIZE), ground)
    _draw_shapes(pen, scene, sky)
    _draw_person(pen, scene, x=46, y=170)
    color, radius = BALLS[scene.sport]
    pen.circle((112, 192), radius, color, "black", 2)
    for x0, y0, x1, y1 in TOOLS[scene.tool]:
        pen.line((166 + x0, 156 + y0, 166 + x1, 156 + y1), "saddlebrown", 5)
    return image if scene.person_on_left else image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def _draw_shapes(pen: ImageDraw.ImageDraw, scene: Scene, sky: str) -> None:
    corners, rotation = SHAPES[scene.shape]
    for number in range(scene.count):
        circle = (SIZE * (2 * number + 1) // (2 * scene.count), 44, 27)
        pen.regular_polygon(
            circle, corners, rotation, None if scene.pattern == "hollow" else scene.color, scene.color, 6
        )
    if scene.pattern == "striped":
        for y in range(20, 72, 10):
            pen.line((0, y, SIZE, y), sky, 3)


def _draw_person(pen: ImageDraw.ImageDraw, scene: Scene, *, x: int, y: int) -> None:
    (hand_x, hand_y), (foot_x, foot_y) = ACTIVITIES[scene.activity]
    pen.line((x, y - 30, x, y + 14), "black", 4)
    for side in (-1, 1):
        pen.line((x, y - 10, x + side * hand_x, y + hand_y), "black", 4)
        pen.line((x, y + 14, x + side * foot_x, y + foot_y), "black", 4)
    happy = scene.mood == "happy"
    pen.circle((x, y - 52), 24, "gold" if happy else "lightsteelblue", "black", 2)
    for side in (-1, 1):
        pen.circle((x + side * 9, y - 60), 3, "black")
    mouth = (x - 13, y - 58, x + 13, y - 36) if happy else (x - 13, y - 47, x + 13, y - 25)
    pen.arc(mouth, *((20, 160) if happy else (200, 340)), "black", 3)


_VERSION = 1  # of what `write_demo` writes, so that a cached demo is never stale
_NUMBERS = ("one", "two", "three", "four")

# Each list begins with the usual word, and goes on into its long tail.
_PICTURE = """picture photo image drawing sketch frame view shot illustration snapshot painting poster panel canvas
    print slide cartoon diagram graphic artwork portrait postcard mural doodle figure plate collage design""".split()
_THING = """shape object thing item form piece token marker symbol emblem badge icon sign counter gadget trinket
    ornament tile chip patch sticker stamp cutout silhouette motif glyph charm bauble widget blob""".split()
_ADJECTIVE = """little simple plain neat flat tidy modest tiny bold crisp odd curious humble lovely quiet dainty quaint
    sturdy sleek vivid faint gentle lively peculiar ordinary charming elegant clumsy playful solemn cheerful rustic
    delicate splendid humdrum whimsical nimble jaunty somber radiant dapper homely stately mellow zany""".split()
_PERSON = """person man woman player child boy girl visitor stranger athlete student neighbor friend tourist pilot
    farmer baker sailor doctor painter dancer teacher singer juggler ranger tailor poet clerk chef nurse""".split()
_COLOR = "color shade hue tint colour tone pigment dye coloring tinge paint stain".split()
_PLACE = "place scene setting location landscape terrain region site area venue habitat locale backdrop".split()
_SPORT = "sport game match contest pastime competition discipline event hobby tournament".split()
_MOOD = "mood feeling emotion temper attitude expression spirit humor sentiment disposition".split()
_PATTERN = "pattern texture finish filling style surface decoration marking look".split()
_ABSENT = """dog cat bus pizza giraffe kite zebra train horse laptop umbrella sofa clock banana elephant boat vase
    toaster bicycle sandwich penguin violin tractor lantern cactus walrus trumpet anchor teapot igloo""".split()


def cached_demo() -> Path:
    folder = get_cache_directory(f"demo-{_VERSION}") / "demo"
    with lock_path(folder):
        if not (folder / SYNTHETIC_MARK).exists():
            write_demo(folder)
    return folder


def write_demo(folder: Path, *, images: int = 600, seed: int = 0) -> None:
    """Twelve questions, one of each type, on each of `images` drawings."""
    rng = random.Random(seed)
    documents: dict[tuple[str, str], list[dict]] = {role: [] for role in FILES}
    for image_id in show_progress(range(1, images + 1), label="Drawing the demo"):
        split = "train" if image_id <= 0.7 * images else "val"
        scene = _random_scene(rng)
        path = folder / f"Images/{split}2014/COCO_{split}2014_{image_id:012d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(scene).save(path, quality=90)
        for number, (question_type, (question, answer)) in enumerate(_questions(scene, rng).items()):
            ids = {"question_id": 100 * image_id + number, "image_id": image_id}
            documents[split, "questions"].append({**ids, "question": question})
            annotation = {**ids, "question_type": question_type, "answers": [{"answer": answer}]}
            documents[split, "annotations"].append(annotation)
    for (split, part), records in documents.items():
        write_json(folder / FILES[split, part], {part: records}, indent=0)
    (folder / SYNTHETIC_MARK).write_text("Generated by zsvqa-hf as a demonstration. This is not TDIUC.\n")


def _zipf(rng: random.Random, words: Sequence[str], slope: float = 1.4) -> str:
    return rng.choices(words, [rank**-slope for rank in range(1, len(words) + 1)])[0]


def _random_scene(rng: random.Random) -> Scene:
    return Scene(
        place=rng.choice(list(PLACES)),
        shape=rng.choice(list(SHAPES)),
        color=_zipf(rng, COLORS, slope=0.9),
        pattern=rng.choice(PATTERNS),
        count=rng.randint(1, len(_NUMBERS)),
        mood=rng.choice(MOODS),
        activity=rng.choice(list(ACTIVITIES)),
        sport=rng.choice(list(BALLS)),
        tool=rng.choice(list(TOOLS)),
        person_on_left=rng.random() < 0.5,
    )


def _questions(scene: Scene, rng: random.Random) -> dict[str, tuple[str, str]]:
    def any_of(words: Sequence[str]) -> str:
        return _zipf(rng, words)

    def described(nouns: Sequence[str]) -> str:
        return f"{any_of(_ADJECTIVE)} {any_of(nouns)}" if rng.random() < 0.3 else any_of(nouns)

    asked = scene.shape if rng.random() < 0.5 else rng.choice([s for s in SHAPES if s != scene.shape])
    return {
        "object_presence": (
            f"Is there a {asked} in the {described(_PICTURE)}?",
            "yes" if asked == scene.shape else "no",
        ),
        "absurd": (f"What {any_of(_COLOR)} is the {described(_ABSENT)}?", "doesnotapply"),
        "color": (f"What {any_of(_COLOR)} is the {described(_THING)}?", scene.color),
        "counting": (f"How many {described(_THING)}s are there?", _NUMBERS[scene.count - 1]),
        "object_recognition": (f"What {any_of(_THING)} is shown in the {described(_PICTURE)}?", scene.shape),
        "scene_recognition": (f"What {any_of(_PLACE)} does this {described(_PICTURE)} show?", scene.place),
        "positional_reasoning": (f"Where is the {described(_PERSON)}?", "left" if scene.person_on_left else "right"),
        "sport_recognition": (f"What {any_of(_SPORT)} does the {described(_PERSON)} play?", scene.sport),
        "attribute": (f"What {any_of(_PATTERN)} does the {described(_THING)} have?", scene.pattern),
        "activity_recognition": (f"What is the {described(_PERSON)} doing?", scene.activity),
        "sentiment_understanding": (f"What {any_of(_MOOD)} is the {described(_PERSON)} in?", scene.mood),
        "utility_affordance": (f"What could the {described(_PERSON)} use here?", scene.tool),
    }
