"""How long the server waits for each site, so that a silent one does not hold up every round."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

_FIRST_PAUSE = 16  # rounds
_LEAST = 1.0  # seconds
_REMEMBERED = 3


@dataclass
class Patience:
    """A site that misses the deadline gets twice the others' time, or a little over its own usual.

    It has the whole `timeout` again after 16 rounds, and after twice as many at each further miss.
    """

    timeout: float
    _round: int = 0
    _others: float = 0.0
    _times: dict[str, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_REMEMBERED))
    )
    _misses: dict[str, int] = field(default_factory=dict)
    _forgiven: dict[str, int] = field(default_factory=dict)
    """The round from which a site has the whole time again."""

    def of(self, name: str) -> float:
        """The seconds to wait for this site."""
        if not self.is_short(name):
            return self.timeout
        beside_others = min(2 * self._others + _LEAST, self.timeout / 2)
        return min(self.timeout, max(beside_others, 1.25 * min(self._times[name], default=0)))

    def is_short(self, name: str) -> bool:
        """Whether the site has lately missed a whole deadline."""
        return self._round < self._forgiven.get(name, 0)

    def missed(self, name: str) -> None:
        """Note that a reply of any kind did not come."""
        if not self.is_short(name):
            self._misses[name] = misses = self._misses.get(name, 0) + 1
            self._forgiven[name] = self._round + (_FIRST_PAUSE << misses - 1)

    def trained(self, seconds: dict[str, float]) -> None:
        """Note a round's end, and how long each update took that came."""
        self._round += 1
        self._others = max(seconds.values(), default=self._others)
        for name, own in seconds.items():
            self._times[name].append(own)
