"""One of Flower's strategies inside ours: it samples, configures and steps, and we aggregate."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, QFedAvg

from strategies.flower import wire
from strategies.rules.base import require


@dataclass
class _Devices:
    """A grid without the auditor."""

    grid: Grid
    auditor: int | None

    def get_node_ids(self) -> list[int]:
        return [node for node in self.grid.get_node_ids() if node != self.auditor]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)


class Wrapped:
    """The strategy that was given as `around`. It never sees the auditor's node."""

    def __init__(self, inner: object, auditor: int | None) -> None:
        require(
            isinstance(inner, FedAvg) and not isinstance(inner, QFedAvg),
            "around= takes FedAvg, or a strategy that steps from its mean, such as FedAdam",
        )
        self.inner, self._auditor = cast(FedAvg, inner), auditor

    def requests(
        self, kind: str, round_: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> dict[int, Message]:
        """Its own, each with a nonce."""
        configure = getattr(self.inner, f"configure_{kind}")
        return {
            own.metadata.dst_node_id: wire.request(
                own.content, own.metadata.dst_node_id, own.metadata.message_type, round_
            )
            for own in configure(round_, arrays, config, _Devices(grid, self._auditor))
        }

    def step(self, round_: int, aggregated: ArrayRecord, request: Message) -> ArrayRecord | None:
        """The rule's result stands in for all replies."""
        inner = self.inner
        metrics = MetricRecord({inner.weighted_by_key: 1})
        content = RecordDict({inner.arrayrecord_key: aggregated, "metrics": metrics})
        own, inner.train_metrics_aggr_fn = inner.train_metrics_aggr_fn, lambda *_: metrics
        try:
            return inner.aggregate_train(round_, [Message(content, reply_to=request)])[0]
        finally:
            inner.train_metrics_aggr_fn = own

    def metrics(self, kind: str, contents: Iterable[RecordDict]) -> MetricRecord:
        """By its own function, over the replies whose metrics have the usual form."""
        key = self.inner.weighted_by_key
        formed = [(form, own) for own in contents if (form := _form(own, key))]
        if not formed:
            return MetricRecord()
        usual = Counter(form for form, _ in formed).most_common(1)[0][0]
        aggregate = getattr(self.inner, f"{kind}_metrics_aggr_fn")
        return aggregate([own for form, own in formed if form == usual], key)


def _form(content: RecordDict, count_key: str) -> Sequence[object]:
    """Its metrics' names and lengths; empty if it has none that could be averaged."""
    if len(content.metric_records) != 1:
        return ()
    ((name, record),) = content.metric_records.items()
    count = record.get(count_key)
    values = [v for own in record.values() for v in (own if isinstance(own, list) else [own])]
    if isinstance(count, list) or not count or count < 0 or not all(map(math.isfinite, values)):
        return ()
    lengths = {key: len(own) if isinstance(own, list) else None for key, own in record.items()}
    return name, *sorted(lengths.items())
