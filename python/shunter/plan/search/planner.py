"""Weighs every layout in every role, and chooses the servers to run."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from shunter._core import Role
from shunter.plan.search.layouts import layouts_for
from shunter.plan.search.scenario import Question
from shunter.plan.search.server import Point, Server
from shunter.plan.search.traffic import Mode

ROLES = (Role.decode, Role.prefill, Role.both)


@dataclass(frozen=True)
class Option:
    """A layout, and its best in each role that it fits in."""

    server: Server
    points: dict[Role, Point]

    @property
    def fits(self) -> bool:
        return Role.decode in self.points


@dataclass(frozen=True)
class Deployment:
    """Combined servers, or prefillers and decoders, each with its number of replicas."""

    groups: tuple[tuple[Point, int], ...]

    @property
    def gpus(self) -> int:
        return sum(point.gpus * count for point, count in self.groups)

    @property
    def requests_per_second(self) -> float:
        return min(point.requests_per_second * count for point, count in self.groups)

    @property
    def is_disaggregated(self) -> bool:
        return len(self.groups) > 1


@dataclass(frozen=True)
class Plan:
    question: Question
    options: list[Option]
    best: Deployment | None

    @property
    def request_rate(self) -> float | None:
        """That replicas are counted for."""
        return self.question.goals.request_rate or (self.best.requests_per_second if self.best else None)

    def replicas(self, point: Point) -> int | None:
        return replicas_for(self.request_rate, point) if self.request_rate and point.meets_goals else None

    def server_of(self, point: Point) -> Server:
        return next(option.server for option in self.options if option.server.layout == point.layout)

    def tokens_per_second_per_gpu(self, point: Point) -> float:
        """A prefiller's are input tokens, and the others' output tokens."""
        traffic = self.question.traffic
        tokens = traffic.input_tokens if point.limits.role == Role.prefill else traffic.output_tokens
        return point.requests_per_second * tokens / point.gpus


def make_plan(question: Question) -> Plan:
    servers = [Server(question, layout) for layout in layouts_for(question.model.config, question.cluster)]
    options = [
        Option(server, {role: point for role in ROLES if (point := server.best(role))}) for server in servers
    ]
    return Plan(question, options, _best(question, options))


def replicas_for(rate: float, point: Point) -> int:
    return max(math.ceil(rate / point.requests_per_second - 1e-9), 1)  # Rounding must not add one.


def _best(question: Question, options: list[Option]) -> Deployment | None:
    """The fewest GPUs that serve the request rate. Failing that or a rate, the most requests."""
    gpus, rate = question.cluster.gpus, question.goals.request_rate
    teams = [team for team in _teams(question.goals.mode, options) if sum(one.gpus for one in team) <= gpus]
    if rate and (enough := [sized for team in teams if (sized := _sized(team, rate)).gpus <= gpus]):
        return min(enough, key=lambda one: (one.gpus, -one.requests_per_second))
    fullest = (_sized(team, _most_requests(team, gpus)) for team in teams)
    return max(fullest, key=lambda one: (one.requests_per_second, -one.gpus), default=None)


def _teams(mode: Mode, options: list[Option]) -> Iterator[tuple[Point, ...]]:
    def able(role: Role) -> list[Point]:
        return [point for option in options if (point := option.points.get(role)) and point.meets_goals]

    if mode != Mode.DISAGGREGATED:
        yield from product(able(Role.both))
    if mode != Mode.COMBINED:
        yield from product(able(Role.prefill), able(Role.decode))


def _sized(team: tuple[Point, ...], rate: float) -> Deployment:
    return Deployment(tuple((point, replicas_for(rate, point)) for point in team))


def _most_requests(team: tuple[Point, ...], gpus: int) -> float:
    if len(team) == 1:
        return gpus // team[0].gpus * team[0].requests_per_second
    prefiller, decoder = team

    def rates(prefillers: int) -> tuple[float, float]:
        decoders = (gpus - prefillers * prefiller.gpus) // decoder.gpus
        return prefillers * prefiller.requests_per_second, decoders * decoder.requests_per_second

    # One rate rises with the prefillers and the other falls, so the best is on either side of their crossing.
    counts = range(1, (gpus - decoder.gpus) // prefiller.gpus + 1)
    crossing = bisect_left(counts, True, key=lambda count: rates(count)[0] >= rates(count)[1])
    return max(min(rates(count)) for count in counts[max(crossing - 1, 0) : crossing + 1])
