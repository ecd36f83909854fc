"""DeepEP's tuning record. An exchange sizes its own buffers and chunks, so the values change nothing."""

from dataclasses import dataclass


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The bytes of one chunk from every rank. Buffer accepts any number, and allocates on first use."""
        return num_ranks * self.num_max_nvl_chunked_recv_tokens * hidden_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The same as `get_nvl_buffer_size_hint`, for the chunks between nodes."""
        return num_ranks * self.num_max_rdma_chunked_recv_tokens * hidden_bytes
