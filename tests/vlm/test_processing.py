import shutil

import pytest
import transformers as hf
from support.tiny_vlms import load_vlm

from zsvqa_hf.encoders.pretrained import Pretrained
from zsvqa_hf.vlm.processing import load_processor, render_answer_context


def test_thinking_is_disabled_through_template_variable(tiny_vlm):
    prompt, before_answer, _ = render_answer_context(load_vlm(tiny_vlm("qwen3_5")).processor)
    assert prompt.endswith("assistant:<think></think>")
    assert before_answer == f"{prompt} "


@pytest.mark.parametrize("finished_block", ["<think>\n\n</think>\n\n", ""])
def test_unconditional_thinking_block_is_closed(tiny_vlm, tmp_path, finished_block):
    processor = hf.AutoProcessor.from_pretrained(tiny_vlm("llava"))
    processor.chat_template = (
        "<image>{{ messages[0].content[1].text }}:{% if add_generation_prompt %}<think>\n"
        "{% else %}" + finished_block + "{{ messages[1].content[0].text }}<end>{% endif %}\n"
    )
    processor.save_pretrained(shutil.copytree(tiny_vlm("llava"), tmp_path / "model"))
    loaded = load_processor(Pretrained.open(str(tmp_path / "model"), hint=""), {})
    assert render_answer_context(loaded)[0] == "<image>?:<think>\n\n</think>\n\n"
