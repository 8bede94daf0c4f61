"""Which answers to trust, as a table and a few sentences for the terminal and the report."""

from dataclasses import dataclass

from mlx_stable.core.results import Trust, Unchecked
from mlx_stable.core.wording import plural
from mlx_stable.evaluation.review import ValidationRows, percent
from mlx_stable.reporting.scores import Table


@dataclass(frozen=True)
class TrustSection:
    table: Table | None
    remarks: list[str]


def section(trust: Trust, validated: ValidationRows | None, rows: int) -> TrustSection:
    table, remarks = None, []
    if validated and (levels := trust["unchecked"]):
        header = ["precision", "least calibrated confidence", "answers", "right here"]
        table = Table("Answers that could be taken unchecked", header, [_line(one, rows) for one in levels])
        if any(level["threshold"] is not None for level in levels):
            remarks.append(_source(len(validated.groups), trust["seen_in_calibration"] or 0, rows))
        if unmet := [level for level in levels if level["threshold"] is None]:
            remarks.append(validated.shortfall(unmet[0]["min_precision"]))
    if (count := trust["unfamiliar"]) is not None:
        verb = "is" if count == 1 else "are"
        remarks.append(f"{count:,} of {plural(rows, 'row')} {verb} unlike the training photos (unfamiliar).")
    return TrustSection(table, remarks)


def _line(level: Unchecked, rows: int) -> list[str]:
    wanted = percent(level["min_precision"])
    if level["threshold"] is None:
        return [wanted, "-", "none", "-"]
    right = "-" if level["precision"] is None else f"{level['precision']:.1%}"
    return [wanted, str(level["threshold"]), f"{level['rows']:,} of {rows:,} ({level['share']:.0%})", right]


def _source(fitted: int, shared: int, rows: int) -> str:
    source = (
        f"The thresholds are those of predict --min-precision, from the run's {fitted:,} validation rows."
    )
    if not shared:
        return f"{source} None of those is among these rows."
    which = "These are rows" if shared == rows else f"{shared:,} of these {rows:,} are rows"
    return (
        f"{source} {which} that they were chosen on, so 'right here' is better than new photos would give. "
        "The promised precision allows for that."
    )
