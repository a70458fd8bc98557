"""The input of an inference backend."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from zsvqa_hf.io.images import require_decodable_images


@dataclass(frozen=True)
class Requests:
    """One request per row, stored by column. A request is identified by its row index.

    Attributes:
        questions: The `question` and `question_words` of each row.
        image_paths: The distinct image files. Empty if the backend uses no images.
        image_indices: The index into `image_paths` of each row.
        completed_rows: The rows that an interrupted job has already answered. They remain in the columns, so that a
            backend can form the same batches as before the interruption.
    """

    questions: pa.Table
    image_paths: Sequence[str]
    image_indices: np.ndarray
    completed_rows: Container[int] = ()

    def __len__(self) -> int:
        return len(self.questions)

    def list_questions(self) -> list[str]:
        """Return the question of each row."""
        return self.questions["question"].to_pylist()

    def resolve_image_paths(self) -> list[str | None]:
        """Return the image file of each row, or None without images. Unusable files are all reported at once."""
        if not self.image_paths:
            return [None] * len(self)
        require_decodable_images(self.image_paths)
        return np.array(self.image_paths, object)[self.image_indices].tolist()
