"""A party's status, for Prometheus."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from floa_app.deploy.party import Party
from floa_app.status.health import Watcher
from floa_app.support.errors import blame


class _Gauges(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._one_at_a_time = watcher, threading.Lock()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._one_at_a_time:
            facts = self._watcher.look()

        def count(key: str) -> int | None:
            return len(facts[key]) if key in facts else None

        late = sum(own["late"] for own in facts["refused"]) if "refused" in facts else None
        saved = (facts.get("checkpoint") or {}).get("time")
        gauges = {
            "healthy": ("1 if `floa status` finds no problem", facts["healthy"]),
            "round": ("The last round", facts.get("round")),
            "round_seconds": ("How long the last round took", facts.get("round-seconds")),
            "skipped_rounds": ("Rounds that left the model as it was", facts.get("skipped-rounds")),
            "connected_nodes": ("Devices and auditors that are connected", count("connected")),
            "absent_nodes": ("Those that are not", count("absent")),
            "selected_devices": ("In the last round", facts.get("selected")),
            "refused_updates": ("In the last round, with the late ones", count("refused")),
            "late_updates": ("In the last round", late),
            "suspect_devices": ("Devices that the audit suspects", count("suspects")),
            "connected": ("1 if this node has contact with its server", facts.get("is-connected")),
            "task_seconds": ("How long this node's last task took", facts.get("seconds")),
            "checkpoint_timestamp_seconds": ("When the last checkpoint was written", saved),
            "certificate_end_timestamp_seconds": ("When it ends", facts["certificate-ends"]),
        }
        for name, value in facts.get("evaluation", {}).items():
            where = "the auditors' root data" if name.startswith("root-") else "the test data"
            gauges[f"model_{name.replace('-', '_')}"] = f"Of the last evaluation, on {where}", value
        for name, (meaning, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"floa_{name}", meaning, float(value))


@contextmanager
def serving_metrics(party: Party) -> Iterator[None]:
    registry, port = CollectorRegistry(), party.config.metrics_port
    registry.register(_Gauges(Watcher(party.folder)))
    with blame(f"metrics-port {port}"):
        server, _ = start_http_server(port, "127.0.0.1", registry)
    with server:
        try:
            yield
        finally:
            server.shutdown()
