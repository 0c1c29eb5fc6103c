"""How good a saved model is: in plain sentences, and with intervals beside a trivial model."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from floa_app.data.names import folded
from floa_app.reports.rankings import Ranking
from floa_app.runs.folder import Line
from floa_app.runs.summary import ROOT

_DEVIATIONS, _RESAMPLES = 1.96, 1000


@dataclass(frozen=True)
class Quality:
    """`final` has the model's figures, and `errors` is its `errors.json`, if it has one."""

    final: Line
    errors: Line
    positive: str = ""

    @cached_property
    def ranking(self) -> Ranking | None:
        """Of two classes, what the curves are drawn from."""
        return Ranking.of(self.errors, self._positive)

    @cached_property
    def trivial(self) -> dict[str, float]:
        """The figures of always predicting the commonest class, or the mean."""
        found = {"auroc": 0.5, "c-index": 0.5, "r2": 0.0}
        found |= {"average-precision": self.ranking.share} if self.ranking else {}
        sizes = self._sizes
        return found | ({"accuracy": 100 * max(sizes.values()) / sizes.total()} if sizes else {})

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Of 95%: Wilson's for the accuracy, and the bootstrap's for the others."""
        margins = dict(self.ranking.margins) if self.ranking else {}
        if (
            len(targets := self.errors.get("targets", [])) == 1
            and None not in targets[0]["predicted"]
        ):
            margins["r2"] = _margins_of_r2(
                *(np.array(targets[0][k]) for k in ("actual", "predicted"))
            )
        found = {
            name: (own + low, min(1, own + high))
            for name, (low, high) in margins.items()
            if (own := self.final.get(name)) is not None and math.isfinite(low + high)
        }
        if self._sizes and (accuracy := self.final.get("accuracy")) is not None:
            found["accuracy"] = _wilson(accuracy / 100, self._sizes.total())
        return found

    def sentences(self) -> Iterator[str]:
        """What someone must know who reads nothing else."""
        final = {
            key.removeprefix(ROOT): own for key, own in self.final.items() if key.startswith(ROOT)
        }
        final = {
            k: v
            for k, v in (self.final if "loss" in self.final else final).items()
            if v is not None
        }
        if len(self.errors.get("classes", ())) == 2 and self._sizes[self._positive]:
            yield self._of_the_positives()
        elif (
            len(targets := self.errors.get("targets", ())) == 1
            and targets[0]["mean-error"] is not None
        ):
            mean = (
                f", where always predicting the mean is off by {own:.3g}"
                if (own := targets[0].get("spread"))
                else ""
            )
            name, error = targets[0]["name"], targets[0]["mean-error"]
            yield f"The model misses “{name}” by {error:.3g} on average{mean}."
        if "accuracy" in final and "accuracy" in self.trivial:
            yield self._of_the_accuracy(final["accuracy"])
        elif "accuracy" in final:
            yield f"The model is right in {final['accuracy']:.1f}% of the cases."
        if "auroc" in final and len(self.errors.get("classes", "ab")) == 2:
            auroc = self._figure("auroc", final)
            yield f"It ranks the cases with an AUROC of {auroc}, where guessing has 0.5."
        if "r2" in final:
            yield f"Its R² is {self._figure('r2', final)}, where 1 is perfect and the mean has 0."
        if "c-index" in final:
            yield f"It orders the risks with a C-index of {final['c-index']:.2f}; guessing has 0.5."
        if "loss" in final and not final.keys() & {"accuracy", "r2", "c-index"}:
            name = next(own for own in ("perplexity", "loss") if own in final)
            yield f"The model's {name} is {final[name]:.4g}."

    @cached_property
    def _sizes(self) -> Counter[int]:
        found = Counter[int]()
        for real, _, count in self.errors.get("counts", ()):
            found[real] += count
        return found

    @property
    def _positive(self) -> int:
        return int([*map(folded, self.errors.get("classes", ()))][:1] != [folded(self.positive)])

    def _of_the_positives(self) -> str:
        kind, counts = self._positive, self.errors["counts"]
        found = sum(n for real, said, n in counts if real == said == kind)
        alarms, cases = sum(n for _, said, n in counts if said == kind), self._sizes[kind]
        right = (
            f"{found / alarms:.0%} of its {alarms:,} alarms are right"
            if alarms
            else "it raises no alarm"
        )
        name = self.errors["classes"][kind]
        recall = f"{found / cases:.0%} of the {cases:,} test cases of “{name}”"
        return f"The model finds {recall}, and {right}."

    def _of_the_accuracy(self, accuracy: float) -> str:
        usual, (low, _) = self.trivial["accuracy"], self.intervals["accuracy"]
        name = self.errors["classes"][self._sizes.most_common(1)[0][0]]
        verdict = "better than" if low > usual else "no better than"
        return (
            f"Its accuracy of {accuracy:.1f}% is {verdict} always saying “{name}” ({usual:.1f}%)."
        )

    def _figure(self, name: str, final: Line) -> str:
        digits = 3 if final[name] > 0.98 else 2
        span = (
            " ({:.{d}f} to {:.{d}f})".format(*own, d=digits)
            if (own := self.intervals.get(name))
            else ""
        )
        return f"{final[name]:.{digits}f}{span}"


def _wilson(share: float, count: int) -> tuple[float, float]:
    extra = _DEVIATIONS**2 / count
    reach = math.sqrt(extra * (share * (1 - share) + extra / 4))
    return 100 * (share + extra / 2 - reach) / (1 + extra), 100 * (share + extra / 2 + reach) / (
        1 + extra
    )


def _margins_of_r2(actual: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
    rows = np.random.default_rng(0).integers(len(actual), size=(_RESAMPLES, len(actual)))
    squares = (actual - predicted) ** 2
    with np.errstate(all="ignore"):
        changes = squares.mean() / actual.var() - squares[rows].mean(1) / actual[rows].var(1)
        low, high = np.quantile(changes, [0.025, 0.975])
    return float(low), float(high)
