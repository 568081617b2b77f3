"""The server's Prometheus metrics. None has a tenant's name: those are many, and private."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .._many.pool import Pool

_SECONDS = [2.0**power for power in range(-6, 10)]


class Metrics:
    def __init__(self, pool: Pool) -> None:
        self._pool, own = pool, CollectorRegistry()
        self.registry = own
        self.requests = Counter("lora_fx_requests", "By outcome", ["status"], registry=own)
        self.tokens = Counter("lora_fx_tokens", "In prompts and answers", ["kind"], registry=own)
        self.queue = Gauge("lora_fx_queue_length", "Choices that wait or run", registry=own)
        self.seconds = Histogram(
            "lora_fx_request_seconds", "From the queue to the end", registry=own, buckets=_SECONDS
        )
        ProcessCollector(registry=own)
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        for name, count in self._pool.stats._asdict().items():
            yield CounterMetricFamily(f"lora_fx_pool_{name}", f"The pool's {name}", count)
        report = self._pool.report()
        held = sum(each.leases > 0 for each in report.loaded)
        yield GaugeMetricFamily("lora_fx_pool_bytes", "In the bank and apart", report.total_bytes)
        yield GaugeMetricFamily("lora_fx_pool_slots_held", "Slots that requests hold", held)
