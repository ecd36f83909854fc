"""The flags of `vllm serve`, up to 0.36, that `shunter serve` does not have under the same name and values.

In the tables, `name` is a switch, `name=` takes a value, and `name+` takes several. In REFUSED, the values
after the `=` ask for nothing, and so are accepted.
"""

from dataclasses import dataclass
from enum import Enum

SHORT_NAMES = {
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-h": "help",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
}

# These have the meaning of another flag.
RENAMED = {
    "data-parallel-address": "master-addr",
    "data-parallel-rpc-port": "master-port",
    "device-memory-utilization": "gpu-memory-utilization",
    "disable-uvicorn-access-log": "disable-access-log",
}
# These set one key of a flag that takes JSON.
JSON_KEYS = {
    "rope-scaling": ("hf-overrides", "rope_scaling"),
    "rope-theta": ("hf-overrides", "rope_theta"),
    "spec-method": ("speculative-config", "method"),
    "spec-model": ("speculative-config", "model"),
    "spec-tokens": ("speculative-config", "num_speculative_tokens"),
}
# The hub's client reads these from the environment.
VARIABLES = {"download-dir": "HF_HUB_CACHE", "hf-token": "HF_TOKEN"}
# These become other flags: those above, and those that have a rule in translate.py.
TRANSLATED = """
    data-parallel-address= data-parallel-rpc-port= device-memory-utilization= disable-uvicorn-access-log
    rope-scaling= rope-theta= spec-method= spec-model= spec-tokens= download-dir= hf-token+
    data-parallel-size-local= data-parallel-start-rank= logging-config=
    structured-outputs-config= tokenizer= tokenizer-revision="""

# These are accepted, for the reason given. None changes an answer, or what a client may ask for.
IGNORED = {
    "always on": """
        enable-expert-parallel enable-chunked-prefill enable-auto-tool-choice
        enable-reasoning enable-prompt-tokens-details enable-request-id-headers enable-ep-weight-filter
        aggregate-engine-logging""",
    "a checkpoint's code never runs": "trust-remote-code code-revision=",
    "only text is served": """
        language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains+
        media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap
        mm-tensor-ipc= mm-ipc-gpu-memory-gb= mm-device-do-normalize interleave-mm-strings skip-mm-profiling
        video-pruning-rate= video-pruning-method= disable-chunked-mm-input encoder-cache-size=
        disable-mm-preprocessor-cache trust-request-mm-kwargs""",
    "Shunter chooses its own kernels, and compiles nothing": """
        attention-backend= attention-config= moe-backend= linear-backend= kernel-config= mamba-backend=
        mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= kda-prefill-backend=
        kda-decode-backend= sparse-indexer-topk-backend= monokernel ir-op-priority=
        enable-flashinfer-autotune disable-cascade-attn compilation-config= optimization-level=
        performance-mode= cudagraph-capture-sizes+ cuda-graph-sizes+ max-cudagraph-capture-size=
        max-seq-len-to-capture= jit-monitor-mode= jit-monitor-verbose model-impl=
        enable-batch-sharded-sampling guided-decoding-backend= allow-deprecated-quantization""",
    "the collectives are built in": """
        all2all-backend= all2all-timeout-seconds= disable-custom-all-reduce dp-sync-interval=
        disable-nccl-for-dp-synchronization dbo-prefill-token-threshold= dbo-schedule= ubatch-size=
        enable-hc-sp enable-shm-tensor-arena expert-placement-strategy= cpu-distributed-timeout-seconds=
        data-parallel-coordinator-startup-timeout-seconds= ray-workers-use-nsight numa-bind""",
    "Shunter lays out its own KV cache": """
        block-size= swap-space= prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit=
        enable-extensible-kv-cache disable-hybrid-kv-cache-manager kv-sharing-fast-prefill swa-bounded-replay
        mamba-cache-mode= mamba-block-size= enable-mamba-shared-prefix-checkpoint
        use-replayssm replayssm-buffer-len= enable-cumem-allocator
        preemption-mode= use-v2-block-manager""",
    "the recurrent state is always float32": """
        mamba-cache-dtype= mamba-ssm-cache-dtype= enable-mamba-cache-stochastic-rounding
        mamba-cache-philox-rounds=""",
    "they tune vLLM's scheduler": """
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive max-num-partial-prefills=
        async-scheduling
        max-long-partial-prefills= scheduler-reserve-full-isl watermark= prefill-schedule-interval=
        enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait= cache-aware-admission-window=
        cache-aware-admission-threshold= async-scheduling-depth= stream-interval= num-scheduler-steps=
        scheduler-delay-factor= max-num-inflight-kv-loads= max-async-kv-loads-per-step=""",
    "they tune vLLM's loader": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns+ use-tqdm-on-load release-weight-page-cache
        pt-load-map-location= shuffle-safetensors-files max-parallel-loading-workers=""",
    "they tune vLLM's HTTP server": """
        uvicorn-log-level= disable-fastapi-docs enable-offline-docs disable-frontend-multiprocessing
        renderer-num-workers= fail-on-environ-validation log-error-stack enable-flash-late-interaction
        endpoint-plugin-stop-timeout= cohere-is-reasoning-model cohere-format=""",
    "each request gets a log line, which never has its prompt": """
        enable-log-requests max-log-len= enable-log-deltas""",
    "they add detail to vLLM's own metrics and traces": """
        collect-detailed-traces+ show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample=
        cudagraph-metrics enable-mfu-metrics enable-layerwise-nvtx-tracing
        enable-logging-iteration-details""",
    "they tune a feature that is off": """
        max-loras= max-lora-rank= max-expert-lora-rank= max-cpu-loras= max-lora-cls-labels= lora-dtype=
        lora-split-k-reduction= lora-target-modules+ lora-extra-vocab-size= fully-sharded-loras
        enable-tower-connector-lora enable-lora-embedding-modules specialize-active-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras dcp-comm-backend= dcp-q-replicate
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= pp-microbatch-min-tokens=
        sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names+
        enable-nccl-comm-suspend offload-backend= cpu-offload-params+ offload-params+
        offload-num-in-group= offload-prefetch-step= elastic-ep-max-dp-size= fault-tolerance-config=
        eplb-config= eplb-window-size= eplb-step-interval= eplb-log-balancedness enable-ssl-refresh
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-supervisor-probe-failure-threshold=""",
}

NODE_0 = "Node 0 serves HTTP and balances all DP ranks"
# The keys say what to use instead.
REFUSED = {
    "There is no pipeline parallelism. Multiply --data-parallel-size by it: all ranks split the experts.": """
        pipeline-parallel-size=1""",
    "Shunter has no context parallelism. Use --data-parallel-size: each DP rank has its own KV cache.": """
        decode-context-parallel-size=1 prefill-context-parallel-size=1""",
    "There is no Ray. Start one process on each node, with --nnodes, --node-rank and --master-addr.": """
        distributed-executor-backend=mp,uni,external_launcher data-parallel-backend=mp worker-use-ray""",
    f"{NODE_0}. Drop it, give each node its --data-parallel-start-rank, and send all requests there.": """
        data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb
        data-parallel-rank=""",
    f"{NODE_0}. Drop it, and probe /health on node 0's --port.": "data-parallel-supervisor-port=",
    "Start servers with --role prefill and --role decode, and put `shunter route` in front of them.": """
        kv-transfer-config=""",
    "Shunter publishes no KV events. Drop it: `shunter route` tracks its replicas' prefixes itself.": """
        kv-events-config=""",
    "Experts stay on the ranks where they were loaded. Drop it, and see their load in the metrics.": """
        enable-eplb num-redundant-experts=0""",
    "A server's size is fixed, and it exits if a rank fails. Run replicas behind `shunter route`.": """
        enable-elastic-ep enable-fault-tolerance""",
    "Weights stay in GPU memory. Use more GPUs, or --quantization.": "cpu-offload-gb=0 offload-group-size=0",
    "Shunter has a host tier of its own, and no LMCache. Drop it.": "kv-offloading-backend=native",
    "Use --kv-cache-memory-bytes.": "num-gpu-blocks-override=",
    "--kv-cache-dtype applies to every attention layer, and fp8 needs no calibration. Drop it.": """
        kv-cache-dtype-skip-layers+ calculate-kv-scales""",
    "Use --max-num-seqs.": "max-num-active-seqs=",
    "Use --max-num-batched-tokens.": "max-num-scheduled-tokens=",
    "Use --max-waiting-requests, which counts only the queue and answers 429.": "max-num-queued-reqs=",
    "Use --max-waiting-tokens, which counts only the queue and answers 429.": "max-num-queued-tokens=",
    "Use --step-timeout-seconds and --distributed-timeout-seconds.": "watchdog-config=",
    "Set CUDA_VISIBLE_DEVICES.": "device-ids+",
    "Start the server under numactl.": "numa-bind-nodes+ numa-bind-cpus+",
    "Shunter has no LoRA. Merge the adapter into the checkpoint, and serve that.": """
        enable-lora lora-modules+ default-mm-loras=""",
    "Shunter serves only text generation. Keep other models on vLLM.": """
        runner=auto,generate convert=auto,none task=auto,generate pooler-config= override-pooler-config=
        diffusion-config= engram-config=""",
    "Shunter takes only text and token ids. Drop it.": """
        enable-prompt-embeds enable-mm-embeds mm-encoder-only mm-tensor-refs-config= ec-transfer-config=
        ec-events-config= ec-manager-config=""",
    "Shunter runs no plug-ins. Drop it; requests can use logit_bias, bad_words and structured_outputs.": """
        logits-processors+ logits-processor-pattern= masked-token-ids+ watermark-config=""",
    "Shunter runs no plug-ins. Drop it.": """
        io-processor-plugin= worker-cls=auto worker-extension-cls= scheduler-cls= model-class-overrides=
        additional-config={} override-attention-dtype=""",
    "Shunter runs no plug-ins. Drop it, and the format is detected from the chat template.": """
        tool-parser-plugin= reasoning-parser-plugin= reasoning-config=""",
    "Shunter runs no tools. Have the client run them.": "tool-server=",
    "Shunter reads only Hugging Face's config.json and tokenizer.json. Serve a checkpoint that has them.": """
        config-format=auto,hf tokenizer-mode=auto,hf,slow,deepseek_v32,deepseek_v4""",
    "Give the settings that differ with --hf-overrides.": "hf-config-path= disable-sliding-window",
    "Drop it. Prompts may be token ids anyway, and return_token_ids gives the output's.": """
        skip-tokenizer-init tokens-only enable-prompt-token-ids return-tokens-as-token-ids""",
    "Use --quantization, or write a checkpoint with `shunter quantize`.": "quantization-config=",
    "Log-probabilities are always the model's raw ones. Drop it.": "logprobs-mode=raw_logprobs",
    "A request may always ask for up to 20 alternatives, and no more. Drop it.": "max-logprobs=20",
    "Sampling draws its noise in float32. Drop it.": "use-fp64-gumbel",
    "A template gets each message's content as one string. Drop it, or adapt the --chat-template.": """
        chat-template-content-format=auto,string""",
    "Weights cannot be swapped or put aside while serving. Restart the server instead.": """
        enable-sleep-mode weight-transfer-config= model-share-config= checkpoint-prepare-on-startup""",
    "Responses do not have these fields. Drop it; the log and /metrics have timings and acceptance.": """
        enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config=
        enable-per-request-metrics per-request-spec-decode-metrics=none fingerprint-mode=none
        fingerprint-value=""",
    "Shunter speaks plain HTTP on --host and --port. Put a proxy in front of it for this.": """
        ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= uds= middleware= grpc
        grpc-port= sse-keep-alive-interval=0""",
    "The routes have no prefix. Drop it, and have the proxy strip its own.": "root-path=",
    "The limits on headers are fixed. Drop it, or set others in a proxy.": """
        h11-max-incomplete-event-size= h11-max-header-count=""",
    "An allowed origin may use every method and header. Drop it, or narrow them in a proxy.": """
        allowed-methods=["*"] allowed-headers=["*"]""",
    "Browsers send no cookies to Shunter. Drop it, and have pages send a bearer token.": "allow-credentials",
    "Shunter does not have these routes. Drop it; /metrics has the load, and /tokenize counts tokens.": """
        enable-server-load-tracking enable-tokenizer-info-endpoint enable-scale-out""",
    "A request cannot bring a template. Use --chat-template.": "trust-request-chat-template",
    "Have clients send stream_options.include_usage.": "enable-force-include-usage",
    "Have clients mark their tools as strict.": "tool-strict-level=auto",
    "Have clients leave out the tools.": "exclude-tools-when-tool-choice-none",
    "The template gets reasoning_effort as it was sent. Map it in a --chat-template.": """
        reasoning-effort-map= anthropic-disabled-thinking-effort=auto""",
    "The role of an answer is always assistant. Drop it.": "response-role=assistant",
    "The limit on /tokenize follows --max-model-len. Drop it.": "max-tokenize-tokens=",
    "The log never holds prompts or answers. Record them in a gateway.": "enable-log-outputs",
    "The histograms' buckets are fixed. Drop it.": "custom-histogram-buckets+",
    "Run the server under Nsight Systems, which shows its NVTX ranges.": "profiler-config=",
    "Use --log-level and --log-format.": "log-config-file=",
    "Use --speculative-config.": "speculative-model= num-speculative-tokens=",
}
# Switches of IGNORED that Shunter cannot turn off.
ALWAYS_ON = {
    "enable-expert-parallel": "The experts are always split over all ranks. Drop it.",
    "enable-chunked-prefill": "Drop it. A prompt is split only if it does not fit --max-num-batched-tokens.",
}


class Arity(Enum):
    SWITCH = ""
    ONE = "="
    SEVERAL = "+"


@dataclass(frozen=True)
class Flag:
    name: str
    arity: Arity
    neutral: tuple[str, ...] = ()


def parse_flags(table: str) -> list[Flag]:
    flags = []
    for entry in table.split():
        name, equals, neutral = entry.partition("=")
        arity = Arity.SEVERAL if name.endswith("+") else Arity(equals)
        flags.append(Flag(name.rstrip("+"), arity, tuple(filter(None, neutral.split(",")))))
    return flags


FLAGS = {
    flag.name: flag
    for table in (TRANSLATED, *IGNORED.values(), *REFUSED.values())
    for flag in parse_flags(table)
}
REASONS = {flag.name: reason for reason, table in IGNORED.items() for flag in parse_flags(table)}
ADVICE = {flag.name: advice for advice, table in REFUSED.items() for flag in parse_flags(table)}
