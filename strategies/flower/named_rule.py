"""The rule that a Flower app gets when it gives only a name."""

from contextlib import suppress
from functools import cache, partial

from strategies.rules import CannotAggregateError, Rule, build
from strategies.rules.composition import FollowingCount, options_of

_FIRST_COUNT = 100  # any that every rule can take; each round sets its own


def rule_named(name: str) -> Rule:
    """With its default options, and f as the largest minority that it can bear in each round.

    At f = 0, `trimmed-mean` and `multi-krum` would be a plain mean.
    """
    make = partial(build, name)
    if options_of(make(f=1)) == options_of(rule := make(f=0)):  # it takes no f
        return rule

    @cache
    def f_for(count: int) -> int:
        for f in range((count - 1) // 2, 0, -1):
            with suppress(CannotAggregateError):
                make(f=f).check_count(count)
                return f
        make(f=0).check_count(count)
        return 0

    return FollowingCount(make, f_for, _FIRST_COUNT)
