"""The layouts that are worth listing, among those that the engine accepts."""

from shunter.model_info.facts import ModelInfo
from shunter.model_info.settings import Layout
from shunter.plan.cost.hardware import Cluster


def layouts_for(model: ModelInfo, cluster: Cluster) -> list[Layout]:
    """Lists one server's layouts. A dense model's DP ranks would share nothing, so it is split only by TP."""
    every = (
        Layout(tensor, ranks // tensor)
        for ranks in range(1, cluster.gpus + 1)
        if _is_useful(ranks, model.shape.experts, cluster)
        for tensor in range(ranks, 0, -1)
        if cluster.node_size(ranks) % tensor == 0 and (model.moe or tensor == ranks)
    )
    return [layout for layout in every if model.fits(layout)]


def _is_useful(ranks: int, experts: int, cluster: Cluster) -> bool:
    """A server takes an even part of a host, or whole hosts that divide the experts evenly, or all."""
    host = cluster.gpu.per_host
    if ranks <= host:
        return host % ranks == 0 or ranks == cluster.gpus
    return ranks % host == 0 and (experts % ranks == 0 or cluster.gpus - ranks < host)
