"""Small synthetic inputs for the dataset tests, and readers of a prepared directory that do not use the package."""

import csv
import json
import random
import zipfile

import pyarrow.parquet as pq
import yaml
from PIL import Image

NOUNS = """cat dog horse table chair lamp kite boat giraffe giraffes zebra umbrella vase pizza clock bench mouse mice
    knife knives child children puppy puppies bus buses woman women violin tractor lantern cactus walrus trumpet anchor
    teapot igloo otter badger falcon hammer ladder magnet napkin oyster parrot quilt rocket saddle tulip wagon yacht
    barrel candle dolphin engine fiddle goblet helmet island jacket kettle lizard mirror needle orchid pebble""".split()
ANSWERS = {"color": ["red", "blue", "green"], "counting": ["one", "two", "three"]}


def make_rows(count=300, seed=0, images=None):
    """Generate `count` rows of two question types, with Zipf-distributed nouns, over `images` distinct image ids."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        question_type = rng.choice(list(ANSWERS))
        noun = rng.choices(NOUNS, [rank**-1.3 for rank in range(1, len(NOUNS) + 1)])[0]
        image_id = 1 + index % (images or count // 2)
        rows.append(
            {
                "question_id": 1000 + index,
                "image_id": image_id,
                "question": f"What color is the {noun}?" if question_type == "color" else f"How many {noun} are there?",
                "question_type": question_type,
                "answer": rng.choice(ANSWERS[question_type]),
                "split": "train" if image_id % 3 else "val",
            }
        )
    return rows


def write_tdiuc(directory, rows, *, prefix="", annotate=lambda row: {}, **top_level):
    """Write `rows` in TDIUC's layout. `annotate(row)` overrides fields of the row's annotation record."""
    for split in ("train", "val"):
        split_rows = [row for row in rows if row["split"] == split]
        questions = [{key: row[key] for key in ("question_id", "image_id", "question")} for row in split_rows]
        annotations = [
            {key: row[key] for key in ("question_id", "image_id", "question_type")}
            | {"answers": [{"answer": row["answer"]}]}
            | annotate(row)
            for row in reversed(split_rows)
        ]
        for path, document in {
            f"Questions/{prefix}OpenEnded_mscoco_{split}2014_questions.json": {"questions": questions},
            f"Annotations/{prefix}mscoco_{split}2014_annotations.json": {"annotations": annotations, **top_level},
        }.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(json.dumps(document))
    return directory


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_image(path, color="red", **options):
    """Write an image with its path in an EXIF tag, so that `prepare` does not merge files as duplicates."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x010E] = "/".join(path.parts[-2:])
    Image.new("RGB", (16, 12), color).save(path, **{"exif": exif, **options})
    return path


def get_coco_name(image_id):
    return f"train2014/COCO_train2014_{image_id:012d}.jpg"


def write_zip(path, directory, prefix=""):
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(directory.rglob("*.*")):
            archive.write(file, prefix + file.relative_to(directory).as_posix())
    return path


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def read_fingerprints(directory):
    return {name: config["fingerprint"] for name, config in read_manifest(directory)["configs"].items()}


def list_split_files(directory, config):
    card = yaml.safe_load((directory / "README.md").read_text().split("---\n")[1])
    entry = next(entry for entry in card["configs"] if entry["config_name"] == config)
    return {file["split"]: directory / file["path"] for file in entry["data_files"]}


def read_rows(directory, config="standard"):
    return [row for path in list_split_files(directory, config).values() for row in pq.read_table(path).to_pylist()]
