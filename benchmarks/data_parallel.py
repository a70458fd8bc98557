"""Which baselines gain from data parallelism: training steps in two one-thread CPU processes, against one process.

The questions and the vocabularies are those of the synthetic TDIUC-size corpus, and the image features are random. The
wall time needs two idle cores. The CPU time is that of the busier process, and depends less on the machine's load.
"""

import json
import os
import subprocess
import sys
import time

IMAGE_SIZES = {"bow": 0, "img": 512, "bow_resnet": 512, "lstm_vgg": 4096}
STEP_COUNTS = {"bow": 40, "img": 40, "bow_resnet": 40, "lstm_vgg": 3}


def time_steps() -> None:
    """Print each model's wall and CPU milliseconds per step as JSON. Every process of a launch calls this."""
    import corpus
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import torch

    from zsvqa_hf.encoders.image_features import ImageFeatures
    from zsvqa_hf.models import MODELS
    from zsvqa_hf.models.recipe import PAPER_BATCH_SIZE
    from zsvqa_hf.runs import RunSpec
    from zsvqa_hf.runtime.accelerator import open_accelerator
    from zsvqa_hf.runtime.collectives import gather_objects
    from zsvqa_hf.training.steps import Step

    rng, generated, timings = np.random.default_rng(0), corpus.generate(1), {}
    words = pc.split_pattern(pc.utf8_lower(pc.utf8_rtrim(pa.array(generated.question, pa.string()), "?")), " ")
    train = pa.table({"question_words": words, "answer": pa.array(generated.answer, pa.string())})
    with open_accelerator() as accelerator:
        for model, step_count in STEP_COUNTS.items():
            schedule = {"epochs": 1, "batch_size": PAPER_BATCH_SIZE, "learning_rate": 3e-4}
            recipe = MODELS[model](RunSpec(model=model, config="standard", seed=0, image_encoder=None, **schedule))
            recipe.prepare(train)
            rows, features = train.take(rng.integers(len(train), size=step_count * PAPER_BATCH_SIZE)), None
            if image_size := IMAGE_SIZES[model]:
                stored = rng.random((len(rows), image_size), np.float32).astype(np.float16)
                features = ImageFeatures(stored.__getitem__, len(stored), accelerator.device)
            examples = recipe.make_examples(rows, features, np.arange(len(rows)), accelerator.device)
            step = Step(recipe.build(features.shape if image_size else None), recipe, examples, accelerator)
            indices = torch.arange(len(rows)).split(PAPER_BATCH_SIZE)
            batches = [(batch, int(examples.lengths[batch.numpy()].max(initial=1))) for batch in indices]
            for batch in batches[:2]:  # allocates the optimizer's state and DDP's buckets
                step(*batch)
            start = np.array([time.perf_counter(), time.process_time()])
            for batch in batches:
                step(*batch)
            elapsed = np.array([time.perf_counter(), time.process_time()]) - start
            timings[model] = (1000 * np.max(gather_objects(elapsed), 0) / step_count).tolist()
        if accelerator.is_main_process:
            print(json.dumps(timings))


def measure_launch(*launcher: str) -> dict[str, list[float]]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, *launcher, __file__, "--worker"], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    single = measure_launch()
    parallel = measure_launch("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1")
    for model in STEP_COUNTS:
        comparisons = [
            f"{clock} {one:.1f} ms in one process, {two:.1f} ms in two ({one / two:.2f}x)"
            for clock, one, two in zip(("wall", "CPU"), single[model], parallel[model], strict=True)
        ]
        print(f"{model}: {'; '.join(comparisons)}")


if __name__ == "__main__":
    if "--worker" in sys.argv:
        time_steps()
    else:
        main()
