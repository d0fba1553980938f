"""Score a question's options from the residuals at their last tokens."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.utils.devices import cached_on_device


@dataclass(frozen=True, eq=False)
class OptionScorer:
    """The reader of an edit that finds a question's options in the tokens.

    Attributes:
        locator: Turns tokens into the text in which the options are found.
        layer: The layer whose output is read.
        vectors: An option's score is the first of these at its last token, plus the second at the
            next token.
    """

    locator: Locator
    layer: int
    vectors: Float[Tensor, "d_model 2"]

    def score_tokens(self, residuals: Float[Tensor, "*token d_model"]) -> Float[Tensor, "*token 2"]:
        """Apply both vectors to every token, since any may turn out to end an option."""
        return residuals.float() @ cached_on_device(self.vectors, residuals.device)

    def score_options(
        self, residuals: Float[Tensor, "*option 2 d_model"]
    ) -> Float[Tensor, "*option"]:
        """Score each option from the residuals at its last token and at the next."""
        scores = self.score_tokens(residuals)
        return scores[..., 0, 0] + scores[..., 1, 1]
