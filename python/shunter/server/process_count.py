"""How many front processes a server has, unless `--api-server-count` says."""

from shunter._core import Role

# A front process streams about 100,000 tokens a second, and a GPU makes up to 8,000. The rest of its time is
# for templates and tokenising.
RANKS_PER_PROCESS = 4


def default_process_count(role: Role, ranks: int, nodes: int, cores: int) -> int:
    """Each of this node's ranks keeps a core, and each process gets two: one for its event loop, and one for
    its workers and the kernel's sending. A prefiller streams nothing."""
    wanted = 1 if role == Role.prefill else -(-ranks // RANKS_PER_PROCESS)
    return max(1, min(wanted, (cores - ranks // nodes) // 2))
