"""Options that mean the same in every strategy that has them."""

from kvdemo.parts import Encoding, Evicting, Policy, Recipe, Strategy, option, record
from kvdemo.strategies.common.quantised_prefill import QuantisedPrefill


def sinks_option(default: int = 4) -> int:
    return option(default, "Sinks: first tokens that always stay", low=0, high=1024)


@record(kw_only=True)
class Rolling(Evicting):
    """Goes on evicting as new tokens arrive, so that its budget holds."""

    while_decoding: bool = option(True, "Keep pruning as new tokens arrive")

    def rolling(self, policy: Policy) -> Policy | None:
        return policy if self.while_decoding else None


@record(kw_only=True)
class Quantised(Strategy):
    """Removes nothing, and stores every entry as a serving engine would."""

    while_reading: bool = option(True, "Quantise during the prefill, as the engines do")

    def recipe(self) -> Recipe:
        return Recipe(rewrite=QuantisedPrefill(Encoding.of(self.storage)) if self.while_reading else None)
