"""Weighs every layout in every role, and chooses the servers to run."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from shunter._core import Role
from shunter.plan.search.layouts import layouts_for
from shunter.plan.search.scenario import Scenario
from shunter.plan.search.server import OperatingPoint, Server
from shunter.plan.search.traffic import Mode

ROLES = (Role.decode, Role.prefill, Role.both)
MOST_SEARCHED_GPUS = 72  # This is an NVL72 rack, or nine hosts of eight.


@dataclass(frozen=True)
class Option:
    """A layout, with its best operating point in each role that it fits in."""

    server: Server
    points: dict[Role, OperatingPoint]

    @property
    def fits(self) -> bool:
        return Role.decode in self.points


@dataclass(frozen=True)
class Deployment:
    """Combined servers, or prefillers and decoders, each with its number of replicas."""

    groups: tuple[tuple[OperatingPoint, int], ...]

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
    scenario: Scenario
    options: list[Option]
    best: Deployment | None

    @property
    def request_rate(self) -> float | None:
        """The rate that replicas are counted for."""
        return self.scenario.goals.request_rate or (self.best.requests_per_second if self.best else None)

    def replicas(self, point: OperatingPoint) -> int | None:
        return replicas_for(self.request_rate, point) if self.request_rate and point.meets_goals else None

    def server_of(self, point: OperatingPoint) -> Server:
        return next(option.server for option in self.options if option.server.layout == point.layout)

    def tokens_per_second_per_gpu(self, point: OperatingPoint) -> float:
        """Counts input tokens for a prefiller, and output tokens for the other roles."""
        traffic = self.scenario.traffic
        tokens = traffic.input_tokens if point.limits.role == Role.prefill else traffic.output_tokens
        return point.requests_per_second * tokens / point.gpus


def make_plan(scenario: Scenario) -> Plan:
    servers = [Server(scenario, layout) for layout in layouts_for(scenario.model.info, scenario.cluster)]
    options = [
        Option(server, {role: point for role in ROLES if (point := server.best(role))}) for server in servers
    ]
    return Plan(scenario, options, _best(scenario, options))


def smallest_server(scenario: Scenario) -> Server | None:
    """The server on the fewest GPUs that can serve the traffic alone, however many the cluster has."""
    cluster, info = scenario.cluster, scenario.model.info
    host = cluster.gpu.per_host
    for gpus in (*range(1, host), *range(host, MOST_SEARCHED_GPUS + 1, host)):
        if gpus * scenario.allowed_bytes < info.weight_bytes:
            continue
        sized = replace(scenario, cluster=replace(cluster, gpus=gpus))
        servers = (Server(sized, one) for one in layouts_for(info, sized.cluster) if one.ranks == gpus)
        if (found := next(filter(Server.can_serve_alone, servers), None)) is not None:
            return found
    return None


def replicas_for(rate: float, point: OperatingPoint) -> int:
    return max(math.ceil(rate / point.requests_per_second - 1e-9), 1)  # Rounding must not add one.


def _best(scenario: Scenario, options: list[Option]) -> Deployment | None:
    """Picks the fewest GPUs that serve the request rate. If none do, or no rate is given, the fastest."""
    gpus, rate = scenario.cluster.gpus, scenario.goals.request_rate
    every = _combinations(scenario.goals.mode, options)
    feasible = [points for points in every if sum(one.gpus for one in points) <= gpus]
    if rate and (enough := [sized for points in feasible if (sized := _sized(points, rate)).gpus <= gpus]):
        return min(enough, key=lambda one: (one.gpus, -one.requests_per_second))
    largest = (_sized(points, _most_requests(points, gpus)) for points in feasible)
    return max(largest, key=lambda one: (one.requests_per_second, -one.gpus), default=None)


def _combinations(mode: Mode, options: list[Option]) -> Iterator[tuple[OperatingPoint, ...]]:
    def eligible(role: Role) -> list[OperatingPoint]:
        return [point for option in options if (point := option.points.get(role)) and point.meets_goals]

    if mode != Mode.DISAGGREGATED:
        yield from product(eligible(Role.both))
    if mode != Mode.COMBINED:
        yield from product(eligible(Role.prefill), eligible(Role.decode))


def _sized(combination: tuple[OperatingPoint, ...], rate: float) -> Deployment:
    return Deployment(tuple((point, replicas_for(rate, point)) for point in combination))


def _most_requests(combination: tuple[OperatingPoint, ...], gpus: int) -> float:
    if len(combination) == 1:
        return gpus // combination[0].gpus * combination[0].requests_per_second
    prefiller, decoder = combination

    def rates(prefillers: int) -> tuple[float, float]:
        decoders = (gpus - prefillers * prefiller.gpus) // decoder.gpus
        return prefillers * prefiller.requests_per_second, decoders * decoder.requests_per_second

    # One rate rises with the prefillers and the other falls, so the best is on either side of their crossing.
    counts = range(1, (gpus - decoder.gpus) // prefiller.gpus + 1)
    crossing = bisect_left(counts, True, key=lambda count: rates(count)[0] >= rates(count)[1])
    return max(min(rates(count)) for count in counts[max(crossing - 1, 0) : crossing + 1])
