"""The marks that models put around their reasoning."""

import re

FRAMES = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"), ("<think>\n", "\n</think>\n\n"))
"""Opening and closing tags. The last pair is the default for a template that has none."""
MARKUP = [(opening.strip(), closing.strip()) for opening, closing in FRAMES]
_UP_TO_THE_ANSWER = re.compile(".*(" + "|".join(re.escape(closing) for _, closing in MARKUP) + r")\s*", re.S)


def final_answer(text: str) -> str:
    """The text after any reasoning."""
    return _UP_TO_THE_ANSWER.sub("", text, 1) if _UP_TO_THE_ANSWER.match(text) else text
