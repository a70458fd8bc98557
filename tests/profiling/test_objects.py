import json

import datasets
import pytest
from scipy import stats
from support import get_shared_path

from zsvqa_hf import ZsvqaError, profile


def write_captions(write_file, name, texts):
    records = [{"image_id": image_id, "caption": text} for image_id, text in texts]
    return write_file(name, json.dumps({"annotations": records}))


@pytest.mark.slow  # category ids import torchvision
def test_object_counts_only_if_detected_and_named(write_file):
    texts = [
        (1, "Two Dogs."),
        (1, "A dog and a cat."),
        (2, "People eat a hot-dog."),
        (3, "A carpet cares."),
        (4, "A bus"),
    ]
    rows = [
        (1, 18, 0.9),
        (1, 18, 0.2),
        (1, 17, 0.3),
        (2, 1, 0.9),
        (2, 58, 0.8),
        (2, 18, 1),
        (3, 3, 0.9),
        (3, 18, 0.9),
        (9, 6, 1),
    ]
    results = [{"image_id": i, "category_id": c, "score": s, "bbox": [0, 0, 1, 1]} for i, c, s in rows]
    corpus, detections = write_captions(write_file, "c.json", texts), write_file("detections.json", json.dumps(results))
    objects = profile(corpus, measures="objects", detections=detections)[0]["objects"]
    assert (objects["images"], objects["counts"]) == (3, {"dog": 1, "hot dog": 1, "person": 1})
    objects = profile(corpus, measures="objects", detections=detections, min_score=0.25)[0]["objects"]
    assert objects["frequencies"] == {"cat": 0.25, "dog": 0.25, "hot dog": 0.25, "person": 0.25}


@pytest.mark.slow
def test_detections_accept_spreadsheet_number_formats(write_file):
    table = write_file("c.csv", "image_id,file_name,caption\n0,a.jpg,a dog\n1000,b.jpg,a cat\n5,c.jpg,a sofa or couch")
    detections = write_file("detections.csv", "Image ID;Label;Score\n0.0;18.0;0,9\n1,000;Cat;1\nc.jpg;sofa;0,6")
    objects = profile(table, measures="objects", detections=detections)[0]["objects"]
    assert objects["counts"] == {"cat": 1, "couch": 1, "dog": 1}


def test_image_id_with_leading_zero_is_string(write_file):
    table = write_file("c.csv", "image_id,caption\n012,a dog\n12,a cat")
    detections = write_file("detections.csv", "image_id,label\n012,dog\n12,cat\n12,bus")
    assert profile(table, measures="objects", detections=detections)[0]["objects"]["counts"] == {"cat": 1, "dog": 1}
    detections = write_file("detections.csv", "image_id,label\n012,cat\n12,dog")
    assert profile(table, measures="objects", detections=detections)[0]["objects"]["counts"] == {}


def test_paired_t_test_matches_scipy_on_common_objects(write_file):
    counts = {"a": {"dog": 8, "cat": 5, "cow": 4, "car": 2, "bus": 1}, "b": {"dog": 1, "cat": 3, "car": 2, "bus": 4}}
    files, detections = [], []
    for name, objects in counts.items():
        images = list(enumerate(label for label, count in objects.items() for _ in range(count)))
        files.append(write_captions(write_file, f"{name}.json", images))
        detections.append(
            write_file(f"{name}.csv", "image_id,label\n" + "\n".join(f"{i},{label}" for i, label in images))
        )
    objects = profile(files, measures="objects", detections=detections)[0]["objects"]
    assert objects["common"] == ["dog", "cat", "car"]  # b has no cow, and bus is not in a's top 80%
    expected = stats.ttest_rel([0.4, 0.25, 0.1], [0.1, 0.3, 0.2])
    assert objects["against"]["b"] == pytest.approx({"t": expected.statistic, "p": expected.pvalue, "distance": 0.5})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("7,dog,1", "names none of the images"),
        ("1,dog,95", "row 2: the score"),
        ("1,dog,", "score"),
        pytest.param("1,12,1", "no category 12", marks=pytest.mark.slow),
    ],
)
def test_invalid_detections_are_rejected(write_file, row, message):
    with pytest.raises(ZsvqaError, match=message):
        detections = write_file("detections.csv", f"image_id,label,score\n{row}")
        profile(write_captions(write_file, "c.json", [(1, "A dog")]), measures="objects", detections=detections)


def test_objects_is_skipped_without_images(write_file, tmp_path):
    text, coco = profile(["A dog"], write_captions(write_file, "c.json", [(1, "A dog")]), measures="objects")
    assert "It needs images" in text["left_out"]["objects"]
    assert "`images=`" in coco["left_out"]["objects"]


@pytest.mark.slow
def test_objects_is_skipped_if_detector_fails_to_load(prepared, tmp_path):
    (result,) = profile(prepared, config="standard", measures="objects", detector=str(tmp_path), image_sample=1)
    assert "`detections=`" in result["left_out"]["objects"]


@pytest.mark.slow
def test_detr_detects_object_in_directory_table_and_embedded_images(write_file):
    image_directory = get_shared_path("data/photos/Images/val2014")
    photo = min(image_directory.iterdir())  # of a dog
    caption = "A dog, and no zebra."
    coco = write_captions(write_file, "coco.json", [(int(photo.stem[-12:]), caption)])
    write_file("own/photo.jpg", photo.read_bytes())
    table = write_file("own/table.tsv", f"image\tcaption\nphoto.jpg\t{caption}")
    embedded = datasets.Dataset.from_dict({"text": [caption], "image": [{"bytes": photo.read_bytes(), "path": None}]})
    results = profile(
        coco, table, embedded.cast_column("image", datasets.Image()), measures="objects", images=image_directory
    )
    if "cannot be downloaded" in (reason := results[0]["left_out"].get("objects", "")):
        pytest.skip(reason)
    assert [result["objects"]["counts"] for result in results] == [{"dog": 1}] * 3
