"""The marks that models put around their reasoning."""

import re

FRAMES = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"), ("<think>\n", "\n</think>\n\n"))
"""The last serves a template that knows none."""
MARKUP = [(opening.strip(), closing.strip()) for opening, closing in FRAMES]
_UP_TO_THE_ANSWER = re.compile(".*(" + "|".join(re.escape(closing) for _, closing in MARKUP) + r")\s*", re.S)


def final_answer(text: str) -> str:
    """Without the reasoning that leads to it."""
    return _UP_TO_THE_ANSWER.sub("", text, 1) if _UP_TO_THE_ANSWER.match(text) else text
