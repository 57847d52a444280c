"""Prometheus metrics. Those that vLLM also has keep its names, which gateways read."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hloserve.runtime.engine.runner import Runner
from hloserve.runtime.requests.outputs import Output
from hloserve.serving.reply.stream import Observer

# Each has its name, the field of `EngineStats`, and its help.
_GAUGES = (
    ("vllm:num_requests_running", "running", "Choices that hold KV blocks"),
    ("vllm:num_requests_waiting", "waiting", "Choices in the queue"),
    ("hloserve_kv_used_blocks", "used_blocks", "Blocks that requests and leases hold"),
    ("hloserve_kv_live_leases", "live_leases", "Leases not yet read or expired"),
    ("hloserve_kv_transfers_in_flight", "transfers_in_flight", "Block transfers under way"),
)
_COUNTERS = (
    ("vllm:prompt_tokens", "prompt_tokens", "Prompt tokens"),
    ("vllm:generation_tokens", "generated_tokens", "Generated tokens"),
    ("vllm:prefix_cache_queries", "prompt_tokens", "Prompt tokens looked up in the cache"),
    ("vllm:prefix_cache_hits", "cached_tokens", "Prompt tokens from the cache, a tier or a peer"),
    ("vllm:num_preemptions", "preemptions", "Choices sent back to the queue for lack of blocks"),
    ("vllm:spec_decode_num_draft_tokens", "draft_tokens", "Draft tokens checked"),
    ("vllm:spec_decode_num_accepted_tokens", "accepted_draft_tokens", "Draft tokens accepted"),
    ("hloserve_computed_tokens", "computed_tokens", "Tokens that the model ran"),
    ("hloserve_encoded_image_tokens", "encoded_image_tokens", "Made by the vision program"),
    ("hloserve_kv_sent_bytes", "kv_sent_bytes", "KV sent to decode workers"),
    ("hloserve_kv_received_bytes", "kv_received_bytes", "KV pulled from prefill workers"),
    ("hloserve_kv_fallbacks", "kv_fallbacks", "Prompts computed here because a pull failed"),
    ("hloserve_kv_tier_tokens", "kv_tier_tokens", "Prompt tokens restored from host or disk"),
)
_BUCKETS_S = [round(0.001 * 2**power, 3) for power in range(20)]
_LABEL = "model_name"


class Metrics:
    def __init__(self, engine: Runner, model: str) -> None:
        self._engine = engine
        self._model = model
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._first_token, self._inter_token, self._latency = (
            Histogram(name, about, [_LABEL], registry=registry, buckets=_BUCKETS_S).labels(model)
            for name, about in (
                ("vllm:time_to_first_token_seconds", "From arrival to a choice's first token"),
                ("vllm:inter_token_latency_seconds", "Between a choice's outputs"),
                ("vllm:e2e_request_latency_seconds", "From arrival to a choice's end"),
            )
        )
        labels = [_LABEL, "finished_reason"]
        self._ended = Counter("vllm:request_success", "Choices ended", labels, registry=registry)
        labels = [_LABEL, "path", "status"]
        self._http = Counter("hloserve_http_requests", "Requests ended", labels, registry=registry)

    def count_request(self, route: str, status: int) -> None:
        self._http.labels(self._model, route, status).inc()

    def observer(self) -> Observer:
        """Times the choices of one request, which has just arrived."""
        arrived_s = time.perf_counter()
        last_s: dict[tuple[int, int], float] = {}

        def observe(prompt_index: int, output: Output) -> None:
            now_s, key = time.perf_counter(), (prompt_index, output.index)
            if output.token_ids:
                histogram = self._inter_token if key in last_s else self._first_token
                histogram.observe(now_s - last_s.get(key, arrived_s))
                last_s[key] = now_s
            if output.finish_reason:
                self._latency.observe(now_s - arrived_s)
                self._ended.labels(self._model, output.finish_reason).inc()

        return observe

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        usage = stats.used_blocks / (stats.num_blocks or 1)
        yield self._sample(GaugeMetricFamily, "vllm:kv_cache_usage_perc", "From 0 to 1", usage)
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, field, about in rows:
                yield self._sample(kind, name, about, getattr(stats, field))

    def _sample(self, kind: type, name: str, about: str, value: float) -> Metric:
        metric = kind(name, about, labels=[_LABEL])
        metric.add_metric([self._model], value)
        return metric
