"""Dispatch, combine and all-reduce for PyTorch tensors. See expert-exchange-python.md and all-reduce.md in
docs/libraries."""

from shunter.ep._native import RankFailure, gather_between_threads
from shunter.ep.all_reduce import AllReduce
from shunter.ep.exchange import Exchange
from shunter.ep.group import Group
from shunter.ep.records import Arrivals, BufferSizes, ExpertRows, TimelineEvent, perfetto_trace

__all__ = [
    "AllReduce",
    "Arrivals",
    "BufferSizes",
    "Exchange",
    "ExpertRows",
    "Group",
    "RankFailure",
    "TimelineEvent",
    "gather_between_threads",
    "perfetto_trace",
]
