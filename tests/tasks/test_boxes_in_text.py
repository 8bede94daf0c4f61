import pytest

from tests.helpers import chat, dump, picture


@pytest.mark.parametrize(
    ("family", "box", "is_warned_of"),
    [
        ("qwen2_5_vl", "<|box_start|>[200,30,1400,90]<|box_end|>", True),
        ("qwen2_5_vl", "<|box_start|>(20,30),(80,50)<|box_end|>", True),
        ("qwen2_5_vl", "<box>20 30 80 50</box>", True),
        ("qwen2_5_vl", "<|box_start|>(0.2,0.3),(0.8,0.5)<|box_end|>", False),
        ("qwen2_vl", "<|box_start|>(20,30),(800,999)<|box_end|>", False),
        ("qwen2_vl", "<|box_start|>(200,30),(1400,90)<|box_end|>", True),
    ],
)
def test_pixels_between_box_tokens_are_warned_of(models, family, box, is_warned_of):
    picture(0, (1500, 100)).save("0.png")
    rows = [chat("Where?", f"stop{box}", "Sure?", "Yes.", image="0.png")]
    _, warnings, problems = dump(rows, model_path=models(family).path)
    assert (any("pixel coordinates" in one for one in warnings), problems) == (is_warned_of, [])
