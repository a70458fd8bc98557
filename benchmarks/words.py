"""Time `zsvqa profile --measures words` on a million texts against a loop over spaCy's tokenizer, as processes.

The texts are synthetic: 6 to 16 of 50,000 words by Zipf's law, with capitals and punctuation. Most are distinct.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from corpus import compute_zipf_probabilities, generate_vocabulary
from harness import ZSVQA, TargetChecker, run_process

TEXT_COUNT = 1_000_000
BASELINE_SCRIPT = """
import json, sys
sys.modules["torch"] = None  # exclude spaCy's optional import of torch from the baseline's time
import spacy
tokenizer = spacy.blank("en").tokenizer
tokens = [token.lower_ for line in open(sys.argv[1], encoding="utf-8") for token in tokenizer(line.strip())]
chunks = [len(set(tokens[end - 100_000 : end])) for end in range(100_000, len(tokens) + 1, 100_000)]
with open(sys.argv[2], "w") as file:
    json.dump({"tokens": len(tokens), "types": len(set(tokens)), "sttr": sum(chunks) / len(chunks) / 1000}, file)
"""

rng = np.random.default_rng(0)
words = generate_vocabulary(rng, 50_000)
lengths = rng.integers(6, 17, TEXT_COUNT)
tokens = rng.choice(words, lengths.sum(), p=compute_zipf_probabilities(len(words)))
tokens += rng.choice(np.array(["", ",", "'s"], object), len(tokens), p=[0.97, 0.02, 0.01])
parts = zip(np.split(tokens, np.cumsum(lengths)[:-1]), rng.choice(["?", ".", ""], TEXT_COUNT).tolist(), strict=True)
texts = [" ".join(part).capitalize() + punctuation for part, punctuation in parts]

with tempfile.TemporaryDirectory() as scratch:
    path, result_path = Path(scratch, "texts.txt"), Path(scratch, "loop.json")
    path.write_text("\n".join(texts), encoding="utf-8")
    command = [*ZSVQA, "profile", str(path), "--measures", "words", "--json"]
    (profile,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    optimized = run_process(*command, repeats=2)
    baseline = run_process(sys.executable, "-c", BASELINE_SCRIPT, path, result_path)
    expected = json.loads(result_path.read_text())

checker = TargetChecker()
is_equal = all(abs(profile[key] - value) < 1e-9 for key, value in expected.items())
checker.check(f"the same tokens, types and STTR as the loop: {expected}", is_equal)
checker.check_speedup(
    f"{TEXT_COUNT:,} texts", optimized=optimized.wall_seconds, baseline=baseline.wall_seconds, target=3
)
checker.exit()
