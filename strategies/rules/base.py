"""What a rule takes and what it returns."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from strategies.findings import FINDINGS, Finding
from strategies.rules.layout import Layout
from strategies.rules.limits import Options, Whole
from strategies.rules.numerics.arithmetic import median, ratio, weighted_sum
from strategies.rules.root_data import RootData, RootExamples
from strategies.rules.sizes import Sizes
from strategies.rules.updates import MOST_DIRECTIONS, CannotAggregateError, Matrix, Updates


def usual_length(lengths: Tensor, noisy: tuple[float, float]) -> Tensor:
    """The round's median, as far as honest noise can explain it."""
    return median(lengths).clamp(min(noisy), max(noisy))


@dataclass(frozen=True)
class Context:
    """What a rule may know about the round, besides the updates.

    Attributes:
        devices: The id of each update's device.
        round: The round's number, from 1.
        weights: The `(d,)` global model.
        layout: Where each layer lies in the weights, and in an update.
        generator: For the rule's random draws, so that a seed repeats a run.
        root: The root data, for a rule that runs at the auditor.
        sizes: The devices' numbers of rows, if their weights are to follow them.
    """

    devices: Sequence[int] = ()
    round: int = 1
    weights: Tensor | None = None
    layout: Layout | None = None
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    root: RootData | None = None
    sizes: Sizes | None = None

    def device_ids(self, updates: Sized) -> Sequence[int]:
        """The id of each row, which is its position if no ids were given."""
        return self.devices or range(len(updates))

    def sized(self, verdict: "Verdict") -> "Verdict":
        """The verdict with weights that also follow `sizes`, if there are any.

        A rule that implements `judge` need not call this; one that forms its own step may.

        >>> context = Context(sizes=Sizes({0: 9400, 1: 300, 2: 100, 3: 500}))
        >>> context.sized(Verdict.of(torch.tensor([1, 1, 1, 0]))).weights
        tensor([0.5000, 0.3750, 0.1250, 0.0000], dtype=torch.float64)
        """
        if self.sizes is None or not verdict.scores.any():
            return verdict
        scores, scales = (own.double().clone() for own in (verdict.scores, verdict.scales))
        kept, devices = scores.nonzero()[:, 0].tolist(), self.device_ids(scores)
        weights, factors = self.sizes.weigh([devices[k] for k in kept], scores[kept].cpu())
        scores[kept] = weights.to(scores)
        scales[kept] *= factors.to(scales)
        return replace(verdict, scores=scores, scales=scales)

    def sample(self, size: int, count: int) -> Tensor:
        """Up to `count` different indices below `size`, at random and sorted."""
        return torch.randperm(size, generator=self.generator)[:count].sort().values

    def noisy_lengths(self) -> tuple[float, float] | None:
        """The range of honest updates' lengths, if devices add noise for differential privacy."""
        return self.root.noisy_lengths() if isinstance(self.root, RootExamples) else None

    def losses_after(self, updates: Tensor) -> Tensor:
        """The root loss of the global model plus each update. Infinity stands for NaN."""
        root, weights = self.require_root(), self.require_weights()
        with torch.no_grad():
            losses = torch.stack([root.loss(weights + update) for update in updates])
        return losses.nan_to_num(torch.inf, torch.inf)

    def require_root(self) -> RootData:
        """The root data. Raises `ValueError` if there is none."""
        if self.root is None:
            raise ValueError("this rule needs root data: pass Context(root=...)")
        return self.root

    def require_weights(self) -> Tensor:
        """The `(d,)` global model. Raises `ValueError` if there is none."""
        if self.weights is None:
            raise ValueError("this rule needs the global model: pass Context(weights=...)")
        return self.weights


@dataclass(frozen=True)
class Verdict:
    """For each update a score of at least 0, a factor to rescale it by, and a reason.

    The reason is empty unless there is something to explain.
    """

    scores: Tensor
    scales: Tensor
    reasons: Sequence[str]
    findings: Sequence[Finding] = ()
    """One for each update's device, from a rule that gathers evidence."""

    @classmethod
    def of(cls, scores: Tensor, scales: Tensor | None = None, refusal: str = "") -> "Verdict":
        """A verdict that gives `refusal` as the reason for every score of 0. Scales default to 1.

        >>> verdict = Verdict.of(torch.tensor([3, 1, 0]), refusal="too long")
        >>> verdict.weights.tolist(), verdict.reasons
        ([0.75, 0.25, 0.0], ['', '', 'too long'])
        """
        scores = scores.double()
        return cls(
            scores,
            torch.ones_like(scores) if scales is None else scales.double(),
            [refusal if score == 0 else "" for score in scores.tolist()],
        )

    @classmethod
    def passing(cls, tests: Mapping[str, Tensor], scales: Tensor | None = None) -> "Verdict":
        """A score of 1 for passing every test. The keys say what it means to fail.

        >>> lengths = torch.tensor([0.1, 1.0, 9.0])
        >>> Verdict.passing({"too short": lengths > 0.5, "too long": lengths < 2}).reasons
        ['too short', '', 'too long']
        """
        passed = torch.stack(list(tests.values()), dim=1)
        reasons = [
            next((why for why, ok in zip(tests, row, strict=True) if not ok), "")
            for row in passed.tolist()
        ]
        return replace(cls.of(passed.all(dim=1), scales), reasons=reasons)

    @property
    def weights(self) -> Tensor:
        """Each update's share of the step. They sum to 1, or to 0 if nothing is trusted."""
        return ratio(self.scores, self.scores.sum())

    def combine(self, updates: Tensor | Sequence[Tensor]) -> Tensor:
        """The weighted mean of the rescaled updates (u_g of FL-OA's Equation 7)."""
        return weighted_sum(self.weights * self.scales, updates)

    def check(self, count: int) -> None:
        """Raise `ValueError` unless this is a valid verdict on `count` updates."""
        if not self.scores.shape == self.scales.shape == (count,) or len(self.reasons) != count:
            raise ValueError(f"a verdict needs {count} scores, scales and reasons")
        if len(self.findings) not in (0, count) or any(k not in FINDINGS for k, _ in self.findings):
            raise ValueError(f"a verdict needs no findings or {count}, of {', '.join(FINDINGS)}")
        numbers = torch.cat([self.scores, self.scales, self.scores.sum()[None]])
        if not (numbers.isfinite() & (numbers >= 0)).all():
            raise ValueError("a verdict's scores and scales must be finite and not negative")


@dataclass(frozen=True)
class Outcome:
    """The `(d,)` step for the global model, and how each device fared."""

    step: Tensor
    verdict: Verdict


Decision = tuple[Verdict, Tensor | None]
"""A verdict, and the step unless it is the verdict's weighted sum of the updates."""


@dataclass(frozen=True)
class Needs:
    """What a rule needs of a round, and what it can do. The parties ask this, never its class."""

    root: bool = False
    """Whether it needs root data, and so runs at the auditor."""
    returns_step: bool = False
    """Whether the auditor has to send the step back, since it is no weighted mean of updates."""
    tensor: bool = False
    """Whether it is written as `judge` or `aggregate`, on one tensor, in place of `weigh`."""
    reads_in_parts: bool = False
    """Whether it never asks for all the updates at once, so that they can stay on disk."""
    runs_privately: bool = False
    """Whether `weigh` can do with `Masked` updates: lengths, and products with `directions`."""
    allows_for_noise: bool = False
    """Whether it expects the noise of differential privacy in honest updates."""
    scores_are_final: bool = False
    """Whether its scores are not to be multiplied by sizes: it has used them, or cannot."""
    knows_attackers: bool = False
    """True of the oracle alone, whose choice no majority of devices overrules."""


class Rule(Options):
    """A defence: `rule(updates)` on an `(n, d)` tensor whose rows are sorted by device id.

    Implement `judge` if the step is a weighted mean of rescaled updates, and `aggregate`
    otherwise. A rule that can do without the whole tensor implements `weigh` in their place.
    Options are the constructor's arguments. A rule never changes its input.
    """

    needs_root = False
    """Whether it needs root data, in which case it runs at the auditor."""

    trainer = "sgd"
    """The local trainer that the rule is usually paired with."""

    tracks_devices = False
    """Whether its memory is by device id, so that `bucketing` cannot come before it."""

    declared = Needs()
    """What holds for its `weigh`. Read `needs`, which also allows for a subclass's overrides."""

    @property
    def name(self) -> str:
        """How messages call it. The server's and the auditor's must be the same."""
        return type(self).__name__

    @property
    def needs(self) -> Needs:
        """What it needs of a round. An override of `judge` or `aggregate` needs the tensor."""
        needs = replace(self.declared, root=self.needs_root)
        steps = self._overrides("aggregate") or self._overrides("__call__")
        if not (steps or self._overrides("judge")):
            return needs
        needs = replace(needs, tensor=True, reads_in_parts=False, runs_privately=False)
        return replace(needs, returns_step=True) if needs.root and steps else needs

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Rule, method)

    def __call__(self, updates: Tensor, context: Context | None = None) -> Outcome:
        """The step and the verdict for these updates, after checking their shape and number."""
        require_matrix(updates)
        self.check_count(len(updates))
        return self.aggregate(updates, context or Context())

    def weigh(self, updates: Updates, context: Context) -> Decision:
        """The verdict on updates that may be on disk or masked, and any step of its own."""
        raise NotImplementedError(f"{type(self).__name__} implements neither judge nor aggregate")

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        """A score and a scale for each update. The step is their weighted mean."""
        return self.weigh(Matrix(updates), context)[0]

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        """The `(d,)` step, and the verdict that goes into the log."""
        if self._overrides("judge"):
            verdict, step = self.judge(updates, context), None
        else:
            verdict, step = self.weigh(Matrix(updates), context)
        verdict, step = _completed(self, (verdict, step), len(updates), context)
        return Outcome(verdict.combine(updates) if step is None else step, verdict)

    def directions(self, context: Context) -> Tensor:
        """The `(g, d)` vectors whose inner products with masked updates `weigh` will ask for.

        The server sees them. So in a private round the root update and the references are trained
        on made-up examples, or get noise.
        """
        return torch.zeros(0, len(context.require_weights()))

    def most_directions(self, classes: int) -> int:
        """A bound on their number, by which devices count what is opened about them.

        `classes` is 0 for a task without any. A subclass that overrides only `directions` counts
        as asking for the most that any rule may.
        """
        return 0

    def check_count(self, count: int) -> None:
        """Raise `CannotAggregateError` if `count` updates are too few."""

    def check_layout(self, layout: Layout) -> None:
        """Raise `ValueError` if the rule does not fit this model."""

    def state_dict(self) -> dict[str, Tensor]:
        """What it remembers across rounds, as named tensors."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave. An empty state is that of a new rule."""


def decide(rule: Rule, updates: Updates, context: Context) -> Decision:
    """Run a rule of any form. This is the one way in which the server and the auditor do so."""
    rule.check_count(len(updates))
    if not (needs := rule.needs).tensor:
        decision = rule.weigh(updates, context)
    elif needs.root and not needs.returns_step:  # the server sums the updates that it holds
        decision = rule.judge(updates.matrix(), context), None
    else:
        outcome = rule(updates.matrix(), context)
        decision = outcome.verdict, outcome.step
    return _completed(rule, decision, len(updates), context)


def directions_asked(rule: Rule, classes: int) -> int:
    """The most directions that a private round of this rule has."""
    names = {"directions", "most_directions"}
    nearest = next(vars(own) for own in type(rule).__mro__ if names & vars(own).keys())
    stated = rule.most_directions(classes) if "most_directions" in nearest else MOST_DIRECTIONS
    return min(stated, MOST_DIRECTIONS)


def _completed(rule: Rule, decision: Decision, count: int, context: Context) -> Decision:
    """Check the verdict. If the step is still to be formed from it, let it follow the sizes."""
    verdict, step = decision
    verdict.check(count)
    if step is None and not rule.needs.scores_are_final:
        verdict = context.sized(verdict)
    return verdict, step


@dataclass
class Tolerant(Rule):
    """A rule that is told f, the number of attackers to expect in a round.

    Args:
        f: The number of attackers that it should bear.
    """

    f: Whole = 0

    def fewest_updates(self) -> tuple[int, str]:
        """The least n that it works with, and the formula for it."""
        return self.f + 1, "f + 1"

    def check_count(self, count: int) -> None:
        fewest, formula = self.fewest_updates()
        if count < fewest:
            raise CannotAggregateError(
                f"{self.name} needs n ≥ {formula} = {fewest} updates for f = {self.f}, not {count}"
            )


@dataclass
class NeedsMajority(Tolerant):
    """A rule that holds only while the f attackers are a minority."""

    def fewest_updates(self) -> tuple[int, str]:
        return 2 * self.f + 1, "2f + 1"


def require_matrix(updates: Tensor) -> None:
    """Raise `ValueError` unless this is an `(n, d)` floating-point tensor with some values."""
    if updates.ndim != 2 or 0 in updates.shape or not updates.is_floating_point():
        raise ValueError(
            "updates must be a floating-point tensor of shape (n, d) that is not empty, "
            f"not {updates.dtype} of shape {tuple(updates.shape)}"
        )


def require(condition: bool, message: str) -> None:
    """Raise `ValueError` with this message unless the condition holds. It is for options."""
    if not condition:
        raise ValueError(message)
