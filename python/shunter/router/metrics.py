"""The router's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shunter.router.addresses import ROLES
from shunter.router.admission import Admission
from shunter.router.replica_pool import STATES, ReplicaPool
from shunter.router.scaling import PrefillMeter, decoders_wanted, prefillers_wanted

OUTCOMES = ("success", "refused", "error", "abort")


class Metrics(Collector):
    def __init__(
        self, pool: ReplicaPool, admission: Admission, meter: PrefillMeter, utilization: float
    ) -> None:
        self._pool = pool
        self._admission = admission
        self._meter = meter
        self._utilization = utilization
        self._registry = CollectorRegistry()
        self._registry.register(self)
        retries = Counter(
            "shunter:router_retries", "Attempts after a failed one.", ["role"], registry=self._registry
        )
        requests = Counter(
            "shunter:router_requests", "Requests that ended.", ["outcome"], registry=self._registry
        )
        self.retries = {role: retries.labels(role) for role in ROLES}
        self.requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        meter, admission = self._meter, self._admission
        queued = [prefiller.status.queued_tokens for prefiller in self._pool.reachable("prefill")]
        decoders = self._pool.reachable("decode")
        sequences = sum(decoder.status.sequences for decoder in decoders) + admission.waiting
        caps = [admission.cap(decoder) for decoder in decoders]
        for name, description, value in (
            ("prefillers_wanted", "For this load.", prefillers_wanted(meter, queued, self._utilization)),
            ("decoders_wanted", "For this load.", decoders_wanted(sequences, caps)),
            ("router_input_tokens_per_second", "Accepted by all prefillers.", meter.input_rate()),
            ("router_prefill_tokens_per_second", "Of one prefiller while it is busy.", meter.speed()),
            ("router_prefill_queued_tokens", "Accepted by prefillers and not finished.", sum(queued)),
            ("router_requests_waiting", "Requests in this router's queue.", admission.waiting),
            ("router_requests_running", "This router's requests on decoders.", admission.running),
        ):
            yield GaugeMetricFamily(f"shunter:{name}", description, value)
        replicas = GaugeMetricFamily("shunter:router_replicas", "Known replicas.", labels=["role", "state"])
        for role in ROLES:
            for state in STATES:
                replicas.add_metric([role, state], self._pool.count(role, state))
        yield replicas
