"""Fits the form that a run's answers are held to, and finds the rows that break --schema."""

from dataclasses import replace

import numpy as np

from mlx_stable.core.errors import Problem
from mlx_stable.core.wording import excerpt
from mlx_stable.data.reasoning import final_answer
from mlx_stable.data.usual_prompt import UsualPrompt
from mlx_stable.processing.answer_key import sampled_rows
from mlx_stable.processing.split import Split
from mlx_stable.tasks.base import Answer, Task
from mlx_stable.tasks.form import ANY_PROMPT, AnswerForm
from mlx_stable.tasks.grammars import Recogniser
from mlx_stable.tasks.json_fields import JsonFields

_MOST_PROMPTS = 20
"""Among more distinct questions than this, none is the adapter's own."""
_SHOWN_CHARACTERS = 40


def fit_form(task: Task, split: Split, has_own_schema: bool) -> AnswerForm | None:
    """None if answers stay free. A reason that the user could mend joins the split's warnings."""
    row_format = split.examples.row_format
    # The user's reward may look for the right answer inside any text.
    if not (grammar := task.grammar()) or (row_format.supervision.other_columns and not has_own_schema):
        return None
    sample = sampled_rows(split)
    prompts = list(dict.fromkeys(UsualPrompt(row.question).as_option for row in sample))
    if template := row_format.prompt or row_format.saved.get("prompt"):
        of_template = AnswerForm(task, [template])
        prompts = [template] if all(of_template.applies_to(row.question) for row in sample) else prompts
    if len(prompts) > _MOST_PROMPTS or not prompts:
        if not has_own_schema:
            return None
        prompts = [ANY_PROMPT]
    if warning := _misfit(task, Recogniser(grammar), sample):
        split.stats.warnings.append(warning)
        return None
    examples = [split.examples[row.index] for row in sample]
    has_thoughts = any(one.turns[-1].reasoning or final_answer(one.answer) != one.answer for one in examples)
    # Where the prompt opens a thought, a model that learns from its own answers goes on reasoning.
    must_think = row_format.supervision.questions_only and bool(
        split.tokenizer and split.tokenizer.opens_thought
    )
    return AnswerForm(task, tuple(prompts), has_thoughts or must_think)


def _misfit(task: Task, recogniser: Recogniser, sample: list[Answer]) -> Problem | None:
    """Only JSON must fit to the letter, since a variant spelling of a label is the same label."""
    for row in sample:
        text = final_answer(row.expected or "").strip()
        if recogniser.fault or (text and isinstance(task, JsonFields) and not recogniser.accepts(text)):
            fix = "Write characters in place of \\u escapes." if "\\u" in text else "--schema FILE gives one."
            cause = recogniser.fault or "no schema fits this answer"
            return Problem(row.file, row.row, f"answers will not be constrained: {cause}. {fix}")
    return None


def held_to_schema(split: Split, task: JsonFields) -> Split:
    """The split, with a problem in place of each row whose answer does not fit the task's schema."""
    recogniser = Recogniser(replace(task, spacing="free", is_fenced=True).grammar() or "")
    fits, problems = np.ones(len(split.stats.rows), bool), list(split.stats.problems)
    for place, index in enumerate(split.stats.rows["index"]):
        text = final_answer(split.examples[index].answer).strip()
        if text and (part := recogniser.fitting_part(text)) is not None:
            fits[place] = False
            rest = excerpt(text[len(part) :], _SHOWN_CHARACTERS) if part != text else "its end"
            where = f", after {excerpt(part[-_SHOWN_CHARACTERS:])}" if part else ""
            fix = "Give it the schema's keys, in their order, and values of their types."
            problems.append(
                split.examples.problem(index, f"the answer breaks --schema at {rest}{where}. {fix}")
            )
    return replace(split, stats=replace(split.stats.part(fits), problems=problems))
