"""The report's cards: the rows that were broken and fixed, each with both adapters' answers."""

from dataclasses import replace

from mlx_stable.compare.decision import Decision
from mlx_stable.compare.scoring import Side
from mlx_stable.evaluation.assessment import Assessment
from mlx_stable.reporting.cards import Card, of_assessment

_MOST_OF_A_KIND = 48


def cards(decision: Decision) -> list[Card]:
    """The broken rows come first, since they are what shipping would cost."""
    before, after = decision.pair

    def card(kind: str, place: int) -> Card:
        old, new = _card(before, place), _card(after, place)
        tags = [f"all {kind}", *dict.fromkeys([*old.tags, *new.tags])]
        return replace(new, answers=old.answers | new.answers, tags=tags)

    kinds = "broken", "fixed"
    return [card(kind, place) for kind in kinds for place in decision.changes[kind][:_MOST_OF_A_KIND]]


def title(decision: Decision) -> str:
    def count(kind: str) -> str:
        total = len(decision.changes[kind])
        return f"{total:,}" if total <= _MOST_OF_A_KIND else f"{_MOST_OF_A_KIND} of {total:,}"

    return f"What {decision.pair[1].name} broke ({count('broken')}), then what it fixed ({count('fixed')})"


def _card(side: Side, place: int) -> Card:
    """One side's card, as `eval` would show it, with the answer under the side's name."""
    (card,) = of_assessment(Assessment(side.task, {"adapter": [side.answers[place]]}))
    (answer,) = card.answers.values()
    return replace(card, answers={side.name: answer})
