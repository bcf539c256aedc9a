"""An HTTP endpoint for Prometheus, which exists only while a service is asked for one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ucda.common.errors import UserError


@dataclass(frozen=True)
class Metric:
    name: str
    """Without the prefix ucda_."""
    description: str
    value: float
    labels: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def serve_metrics(host: str, port: int, list_metrics: Callable[[], Iterable[Metric]]) -> Iterator[None]:
    """Serve gauges at /metrics. `list_metrics` is called for each request."""
    from prometheus_client import CollectorRegistry, start_http_server
    from prometheus_client.core import GaugeMetricFamily

    def collect_families() -> Iterable[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}
        for metric in list_metrics():
            family = GaugeMetricFamily(f"ucda_{metric.name}", metric.description, labels=list(metric.labels))
            families.setdefault(metric.name, family).add_metric(list(metric.labels.values()), metric.value)
        return families.values()

    registry = CollectorRegistry()
    collector: Any = type("Collector", (), {"collect": staticmethod(collect_families)})()
    registry.register(collector)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise UserError(
            f"Cannot serve metrics on {host}:{port} ({error.strerror}). Give another --metrics."
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
