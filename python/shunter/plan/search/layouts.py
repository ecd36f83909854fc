"""The layouts that are worth listing, among those that the engine accepts."""

from shunter.bench.floors import Sizes
from shunter.model_info.presets import Config, Layout
from shunter.plan.cost.hardware import Cluster

MOST_TENSOR_RANKS = 32
WIDTH_MULTIPLE = 16


def ranks_of(layout: Layout) -> int:
    return layout.tensor_parallel_size * layout.data_parallel_size


def accepts(config: Config, layout: Layout) -> bool:
    """As `require_fit` in src/model/weights/shard.cpp decides."""
    sizes, ways = Sizes.of(config), layout.tensor_parallel_size

    def splits(heads: int, shared: int) -> bool:
        return heads % ways == 0 and (shared % ways == 0 or ways % shared == 0)

    has_dense = sizes.sparse_layers < sizes.full_layers + sizes.linear_layers
    widths = [sizes.dense_inner if has_dense else 0, sizes.shared_inner]
    return (
        ways <= MOST_TENSOR_RANKS
        and splits(config["num_attention_heads"], config["num_key_value_heads"])
        and splits(config.get("linear_num_value_heads", 0), config.get("linear_num_key_heads", 0))
        and all(width == 0 or width >= ways * WIDTH_MULTIPLE for width in widths)
        and (sizes.experts == 0 or ranks_of(layout) <= sizes.experts)
    )


def layouts_for(config: Config, cluster: Cluster) -> list[Layout]:
    """Of one server, on up to all the GPUs. A dense model's replicas share nothing, so each is a server."""
    sizes = Sizes.of(config)
    every = (
        Layout(tensor, ranks // tensor)
        for ranks in range(1, cluster.gpus + 1)
        if _is_useful(ranks, sizes.experts, cluster)
        for tensor in range(ranks, 0, -1)
        if cluster.node_size(ranks) % tensor == 0 and (sizes.sparse_layers or tensor == ranks)
    )
    return [layout for layout in every if accepts(config, layout)]


def _is_useful(ranks: int, experts: int, cluster: Cluster) -> bool:
    """A server takes an even part of a host, or whole hosts that divide the experts evenly, or all."""
    host = cluster.gpu.per_host
    if ranks <= host:
        return host % ranks == 0 or ranks == cluster.gpus
    return ranks % host == 0 and (experts % ranks == 0 or cluster.gpus - ranks < host)
