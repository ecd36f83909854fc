"""The whole path from HTTP to the GPU and back."""

from contextlib import closing

import pytest

from reciter import CUE, RECITAL
from serving import COMPLETIONS, read_events, serve


@pytest.mark.gpu
def test_the_gpu_serves_batches_frees_cancelled_work_and_shuts_down(reciter_model):
    with serve(reciter_model, "--kv-cache-memory-bytes", 2**26, "--max-num-seqs", 8, device="cuda") as server:
        body = {"prompt": [CUE, "a" * 300 + CUE], "n": 6, "max_tokens": 100}
        assert [choice["text"] for choice in server.post(COMPLETIONS, body)["choices"]] == [RECITAL] * 12
        assert server.complete(CUE, max_tokens=100, stop="<END>")["text"] == RECITAL.partition("<")[0]
        long = {"prompt": CUE, "n": 64, "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with closing(server.begin(COMPLETIONS, long)) as connection:
            assert next(read_events(connection.getresponse()))["choices"][0]["text"] == "H"
        server.wait_until_idle()
        server.process.terminate()
        assert server.process.wait(30) == 0
