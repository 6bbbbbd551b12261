"""What the tools return: the few keys of profctl's JSON that an assistant needs."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

Number = Annotated[float, PlainSerializer(lambda value: float(f"{value:.4g}"), float)]
Where = Annotated[str | None, Field(description="function (file:line)")]


def _first(count: int) -> BeforeValidator:
    return BeforeValidator(lambda items: items[:count])


def _last(count: int) -> BeforeValidator:
    return BeforeValidator(lambda items: items[-count:])


class Process(BaseModel):
    pid: int
    rank: int | None
    job: str
    command: str
    step: int
    step_ms: Number | None
    since_step_s: Number | None = Field(description="Far above step_ms if it is hung.")


class Jobs(BaseModel):
    processes: Annotated[list[Process], _first(32)]
    count: int


class Finding(BaseModel):
    cause: str
    headline: str
    where: Where
    rank: int | None
    saves_ms: Number = Field(description="The estimated gain in the mean step.")
    evidence: Annotated[list[str], _first(3)]
    advice: str


class Line(BaseModel):
    where: Where
    step_ms: Number


class Diagnosis(BaseModel):
    capture_id: str | None
    verdict: str = Field(
        description="With no findings: that it is healthy, or why that is unknown."
    )
    findings: list[Finding] = Field(description="Fix the first one first.")
    lines: Annotated[list[Line], _first(5)] = Field(description="The longest of the step.")
    warnings: Annotated[list[str], _first(5)]

    @classmethod
    def of(cls, capture_id: str, summary: dict[str, Any]) -> Diagnosis:
        verdict = summary["verdict"]
        advice = "" if summary["findings"] else verdict["advice"]
        words = f"{verdict['kind']}: {verdict['headline']} {advice}".strip()
        return cls.model_validate({**summary, "capture_id": capture_id, "verdict": words})


class Death(BaseModel):
    pid: int | None
    rank: int | None
    exit_status: int | None
    signal: int | None
    exception: Annotated[str, _first(500)]
    step: int | None
    where: Where
    where_age_s: Number | None = Field(description="Set if `where` is only where it was last seen.")


class Postmortem(BaseModel):
    finding: str
    culprits: list[int] = Field(description="The ranks that failed first.")
    processes: Annotated[list[Death], _first(3)]
    notes: list[str]


class Profile(BaseModel):
    exit_status: int
    diagnosis: Diagnosis | None
    problem: str = Field(description="Why there is no diagnosis.")
    postmortem: Postmortem | None
    output: str = Field(description="The end of the command's output, if there is no diagnosis.")


class PaceChange(BaseModel):
    at: float = Field(description="Unix time.")
    step: int
    kind: str
    before_ms: Number
    after_ms: Number
    where: Where
    cause: str
    finding: str
    advice: str


class Run(BaseModel):
    id: str
    pid: int
    rank: int | None
    command: str
    started: float
    ended: float | None
    steps: int
    step_ms: Number | None
    changes: Annotated[list[PaceChange], _last(3)]


class History(BaseModel):
    runs: Annotated[list[Run], _last(16)]
    count: int


class LineChange(BaseModel):
    where: Where
    a_ms: Number
    b_ms: Number


class Comparison(BaseModel):
    answer: str
    significance: str = Field(description="change, noise (none above 4%) or unknown.")
    change: Number | None = Field(description="B/A - 1 of the step's time. Negative is faster.")
    low: Number | None
    high: Number | None
    results_agree: bool | None = Field(description="False if B computes something else.")
    lines: Annotated[list[LineChange], _first(5)]
    warnings: list[str]
