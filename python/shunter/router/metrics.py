"""The router's Prometheus metrics."""

from functools import partial

from shunter.http.metrics import Registry
from shunter.http.protocol import End
from shunter.http.shared import SharedNumbers
from shunter.router.admission import Admission
from shunter.router.options import RouterOptions
from shunter.router.replicas.addresses import ROLES, Role
from shunter.router.replicas.replica_pool import STATES, ReplicaPool
from shunter.router.replicas.scaling import PrefillMeter, decoders_wanted, prefillers_wanted

OUTCOMES = ("success", "refused", "error", "abort")


class Metrics:
    """Each of the router's processes polls every replica, so any of them can answer for the deployment."""

    def __init__(
        self,
        shared: SharedNumbers,
        pool: ReplicaPool,
        admission: Admission,
        meter: PrefillMeter,
        options: RouterOptions,
    ) -> None:
        registry = Registry(shared, options.metrics_prefix)
        self.render = registry.render

        def queued() -> list[int]:
            return [prefiller.status.queued_tokens for prefiller in pool.reachable("prefill")]

        def prefillers() -> float:
            return prefillers_wanted(meter, queued(), options.prefill_utilization)

        def decoders() -> float:
            reachable = pool.reachable("decode")
            sequences = sum(decoder.status.sequences for decoder in reachable) + admission.waiting.total()
            return decoders_wanted(sequences, [admission.cap(decoder) for decoder in reachable])

        def cached_pages(role: Role) -> int:
            return sum(replica.cache.pages for replica in pool.reachable(role))

        for name, description, read in (
            ("prefillers_wanted", "For this load.", prefillers),
            ("decoders_wanted", "For this load.", decoders),
            ("router_input_tokens_per_second", "Accepted by all prefillers.", meter.input_rate),
            ("router_prefill_tokens_per_second", "Of one prefiller while it is busy.", meter.speed),
            (
                "router_prefill_queued_tokens",
                "Accepted by prefillers and not finished.",
                lambda: sum(queued()),
            ),
            ("router_requests_waiting", "Requests in this router's queue.", admission.waiting.total),
            ("router_requests_running", "This router's requests on decoders.", admission.running.total),
        ):
            registry.computed("gauge", name, description, read)
        for role in ROLES:
            pages = partial(cached_pages, role)
            registry.computed("gauge", "router_cached_pages", "As the replicas report.", pages, role=role)
            for state in STATES:
                count = partial(pool.count, role, state)
                registry.computed(
                    "gauge", "router_replicas", "Known replicas.", count, role=role, state=state
                )
        self.retries = {
            role: registry.counter("router_retries", "Attempts after a failed one.", role=role)
            for role in ROLES
        }
        self.resumed = registry.counter("router_resumed", "Times that a request went on from earlier tokens.")
        self.requests = {
            outcome: registry.counter("router_requests", "Requests that ended.", outcome=outcome)
            for outcome in OUTCOMES
        }
        self.moves = registry.counter("router_moves", "Requests moved to another decoder.")
        self._prompt_tokens = registry.counter("router_prompt_tokens", "Of requests that were answered.")
        self._cached_tokens = registry.counter("router_prompt_tokens_cached", "Those that none computed.")
        self._local_prefills = registry.counter("router_local_prefills", "Requests that needed no prefiller.")

    def count_prompt(self, end: End, *, is_local: bool) -> None:
        self._prompt_tokens.add(end.prompt_tokens or 0)
        self._cached_tokens.add(end.cached_tokens or 0)
        self._local_prefills.add(is_local)
