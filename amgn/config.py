"""The settings that a saved model carries. Defaults are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from amgn_kernels import MAX_NODES

Group = Literal["ee", "es", "ss"]
# The upper limits are far above real use. They keep a slip, or a stranger's model, from taking all memory.
Positive = Annotated[int, Field(ge=1, le=1_000)]
Large = Annotated[int, Field(ge=1, le=10**9)]  # A count that costs nothing by being large.
Width = Annotated[int, Field(ge=1, le=2_048)]
MAX_HOPS = 16
Probability = Annotated[float, Field(ge=0, lt=1)]

SCRATCH = "scratch"  # In place of an encoder's name: a small random one, with no download.


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def describe(error: ValidationError) -> str:
    """One clause for each refused setting."""
    return "; ".join(
        ": ".join(
            filter(
                None,
                [
                    ".".join(map(str, fault["loc"])),
                    "no such setting"
                    if fault["type"] == "extra_forbidden"
                    else fault["msg"].removeprefix("Value error, "),
                ],
            )
        )
        for fault in error.errors()
    )


class EncoderConfig(Settings):
    encoder: str = Field(default="FacebookAI/roberta-large", min_length=1)
    max_length: int = Field(default=512, ge=32, le=32_768)
    attention_dropout: Probability | None = None  # None keeps the encoder's own.
    hidden_dropout: Probability | None = None
    adapter_rank: Positive | None = None  # None trains every weight.
    cpu_precision: Literal["fp32", "int8"] = "fp32"  # What "auto" means in prediction on a CPU.

    @model_validator(mode="after")
    def _adapters_have_a_base(self) -> Self:
        if self.adapter_rank and self.encoder == SCRATCH:
            raise ValueError("adapter_rank needs a pretrained encoder")
        return self


class SelectorConfig(EncoderConfig):
    kind: Literal["single", "two-hop"] = "single"
    top_k: Positive = 3
    coverage: float = Field(default=1.0, gt=0, le=1)  # Two-hop: stop short of top_k when this sure.


class GraphConfig(Settings):
    mentions: str = Field(default="hf:dslim/bert-base-NER", pattern=r"^(rules|spacy:.+|hf:.+)$")
    plus: bool = False  # AMGN+'s two changes to the relations.
    max_entities: Positive = 80
    max_sentences: Positive = 30

    @property
    def max_nodes(self) -> int:
        return self.max_entities + self.max_sentences

    @model_validator(mode="after")
    def _fits_the_kernels(self) -> Self:
        if self.max_nodes > MAX_NODES:
            raise ValueError(f"max_entities + max_sentences must be at most {MAX_NODES}")
        return self


class ReaderConfig(EncoderConfig):
    """What every reader has. Each kind adds its own settings, in its own folder."""

    kind: str
    dropout: Probability = 0.3
    max_answer_tokens: Positive = 50  # In words.

    @property
    def most_cited(self) -> int | None:
        """The most paragraphs that a prediction can cite, if there is a limit."""
        return None


class JointConfig(ReaderConfig):
    """For a reader that encodes all its paragraphs in one sequence."""

    node_dim: Width = 300  # Not in AMGN's paper; DFGN's default.
    support_weight: float = Field(default=5.0, ge=0)
    encoder_heads: bool = False  # In no paper; it helps when there is little training data.


class CitingConfig(JointConfig):
    """For one that also scores each sentence alone."""

    support_threshold: Probability = 0.5
    cited_paragraphs: Positive | None = None

    @property
    def most_cited(self) -> int | None:
        return self.cited_paragraphs
