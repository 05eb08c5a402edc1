"""The settings that a saved model carries. Defaults are the paper's, except for `Rules`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from amgn.utils.plugins import NAME
from amgn_kernels import MAX_NODES, MAX_RELATIONS

# The upper limits are far above real use. They keep a slip, or a stranger's model, from taking all memory.
Positive = Annotated[int, Field(ge=1, le=1_000)]
Large = Annotated[int, Field(ge=1, le=10**9)]  # A count that costs nothing by being large.
Width = Annotated[int, Field(ge=1, le=2_048)]
MAX_HOPS = 16
MAX_GROUPS = 64
Probability = Annotated[float, Field(ge=0, lt=1)]

BUILT_IN = "built in"  # Marks a setting that a run with `init` cannot change.
ADJUSTABLE = "adjustable"  # Marks one that a selector can take another value of without being trained again.

SCRATCH = "scratch"  # In place of an encoder's name: a small random one, with no download.

PAPER_GROUPS: dict[str, tuple[str, ...]] = {
    "ee": ("same_sentence", "same_mention"),
    "es": ("belongs_to", "mentioned_in"),
    "ss": ("adjacent", "shared_mention"),
}


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Name = Annotated[str, Field(pattern=NAME)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_split_commas)]  # On a command line, "a,b".


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def marked(cls, mark: str) -> list[str]:
        """The settings that are `BUILT_IN`, or `ADJUSTABLE`."""
        return [name for name, field in cls.model_fields.items() if mark in field.metadata]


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
    encoder: Annotated[str, BUILT_IN] = Field(default="FacebookAI/roberta-large", min_length=1)
    # The hub's commit. A run records the one that it fetched. None is the cached one, or else the newest.
    revision: Annotated[str | None, BUILT_IN] = Field(default=None, pattern=r"^[0-9a-f]{40}$")
    max_length: int = Field(default=512, ge=32, le=32_768)
    attention_dropout: Annotated[Probability | None, BUILT_IN] = None  # None keeps the encoder's own.
    hidden_dropout: Annotated[Probability | None, BUILT_IN] = None
    adapter_rank: Annotated[Positive | None, BUILT_IN] = None  # None trains every weight.
    # What "auto" means in prediction on a CPU: the first of these that it is fast at, or else fp32.
    cpu_precision: Annotated[Literal["fp32", "bf16", "int8", "bf16,int8"], ADJUSTABLE] = "fp32"

    @property
    def keeps_pretrained(self) -> bool:
        """Whether the encoder's own weights never change, so that they are fetched by name and not saved."""
        return self.adapter_rank is not None

    @model_validator(mode="after")
    def _adapters_have_a_base(self) -> Self:
        if self.adapter_rank and self.encoder == SCRATCH:
            raise ValueError("adapter_rank needs a pretrained encoder")
        return self


class SelectorConfig(EncoderConfig):
    kind: Literal["single", "two-hop"] = "single"
    top_k: Annotated[Positive, ADJUSTABLE] = 3
    # Two-hop: it stops short of top_k when this sure, and skips paragraphs that their words make less likely.
    coverage: Annotated[float, ADJUSTABLE] = Field(default=1.0, gt=0, le=1)
    screen: Annotated[Probability, ADJUSTABLE] = 0.0


class GraphConfig(Settings):
    mentions: str = Field(default="hf:dslim/bert-base-NER", pattern=r"^(rules|spacy:.+|hf:.+)$")
    plus: bool = False  # AMGN+'s two changes to the relations.
    edges: bool = True  # Without them, a reader keeps every layer and passes no message.
    max_entities: Positive = 80
    max_sentences: Positive = 30
    # Each group's relations. Those given are added to the paper's three, or replace one of them.
    groups: dict[Name, Names] = Field(default=PAPER_GROUPS, max_length=MAX_GROUPS)

    @field_validator("groups", mode="before")
    @classmethod
    def _beside_the_papers(cls, groups: Any) -> Any:
        if not isinstance(groups, dict):
            return groups
        return PAPER_GROUPS | {name: names for name, names in groups.items() if names is not None}

    def with_only(self, **groups: tuple[str, ...]) -> Self:
        """These settings for a reader that has its own fixed groups, or none."""
        return self.model_copy(update={"groups": groups, "plus": False})

    def relations(self) -> dict[str, tuple[str, ...]]:
        """Each group's relations, after the two changes of `plus`."""
        if not self.plus:
            return self.groups
        groups = {
            name: ["same_paragraph" if relation == "adjacent" else relation for relation in names]
            for name, names in self.groups.items()
        }
        groups["ee"].append("question_entity")
        return {name: tuple(dict.fromkeys(names)) for name, names in groups.items()}

    @property
    def max_nodes(self) -> int:
        return self.max_entities + self.max_sentences

    @model_validator(mode="after")
    def _fits_the_kernels(self) -> Self:
        if self.max_nodes > MAX_NODES:
            raise ValueError(f"max_entities + max_sentences must be at most {MAX_NODES}")
        for name, names in self.relations().items():
            if not 1 <= len(names) <= MAX_RELATIONS or len(set(names)) < len(names):
                raise ValueError(
                    f"the group {name} must have 1 to {MAX_RELATIONS} different relations, got {list(names)}"
                )
        return self


class Rules(Settings):
    """What is decided by rule, and not learnt, between a question and its answer. A model saves all of it."""

    # The question.
    recase: bool = True  # Respell it as its paragraphs do, so that its case cannot change the answer.
    answer_form: bool = True  # Its opening decides between a span and yes or no, where it can.
    conjuncts: bool = True  # A judge is asked "Are A and B both ...?" of each.
    # After a search, for the two-hop selector: the weight of each of `search_clues`, and how sure it must be.
    rank_weight: float = 2.5
    coverage_weight: float = 15.0
    bridge_weight: float = 11.0
    search_coverage: Probability = 0.99
    reread: bool = False  # Read the paragraphs again, without those that were not needed.
    # The answer.
    max_answer_tokens: Positive = 50  # In words.
    whole_words: bool = True
    # Start and end logits are blind to length, and could join the start of one answer to the end of another.
    word_cost: float = Field(default=0.0, ge=0)  # What each of a span's first few words costs its score.
    costly_words: Positive = 6
    no_answer_threshold: float = Field(default=0.5, ge=0, le=1)  # For a reader that abstains.
    # What is cited, by a reader that scores each sentence.
    support_threshold: Probability = 0.5
    cite_answer: bool = True  # The answer's own sentences, whatever their scores.
    cited_paragraphs: Positive | None = None  # Exactly so many. The next three then have no say.
    # What a paragraph's best sentence needs: in the second of the likeliest pair, and in any other.
    partner_threshold: Probability | None = None  # None is `support_threshold`.
    further_threshold: Probability | None = None
    # Whether that second must also have a word of the question, unless a third is cited.
    partner_on_topic: bool = False


# Formats 1 to 4 keep these beside the reader's other settings.
_LOOSE_RULES = (
    *("max_answer_tokens", "no_answer_threshold", "reread"),
    *("support_threshold", "cited_paragraphs", "further_threshold"),
)


def gather_rules(reader: dict[str, Any]) -> dict[str, Any]:
    """A reader's settings, with any rules that lie loose among them moved into `rules`."""
    loose, rules = {key: reader[key] for key in _LOOSE_RULES if key in reader}, reader.get("rules", {})
    if not loose or not isinstance(rules, dict):
        return reader
    return {key: value for key, value in reader.items() if key not in loose} | {"rules": rules | loose}


class ReaderConfig(EncoderConfig):
    """What every reader has. Each kind adds its own settings, in its own folder."""

    kind: str
    dropout: Probability = 0.3
    rules: Rules = Rules()

    _gather_rules = model_validator(mode="before")(lambda x: gather_rules(x) if isinstance(x, dict) else x)

    def for_graph(self, graph: GraphConfig) -> Self:
        """These settings with any defaults that depend on `graph`. A misfit raises ValueError."""
        return self

    @property
    def most_cited(self) -> int | None:
        """The most paragraphs that a prediction can cite, if there is a limit."""
        return None

    @property
    def can_abstain(self) -> bool:
        """Whether the reader can say "not found"."""
        return False


class JointConfig(ReaderConfig):
    """For a reader that encodes all its paragraphs in one sequence."""

    node_dim: Width = 300  # Not in AMGN's paper; DFGN's default.
    support_weight: float = Field(default=5.0, ge=0)
    heads: Literal["cascade", "mlp"] = "cascade"  # The answer's. Only the cascade is in the papers.
    encoder_heads: bool = False  # In no paper; it helps when there is little training data.
    # Whether only the layers above the encoder learn. Training then stores its states.
    frozen: Annotated[bool, BUILT_IN] = False

    @property
    def keeps_pretrained(self) -> bool:
        return self.frozen or super().keeps_pretrained

    @model_validator(mode="after")
    def _has_something_to_freeze(self) -> Self:
        if self.frozen and self.encoder == SCRATCH:
            raise ValueError("frozen needs a pretrained encoder")
        if self.frozen and self.adapter_rank:
            raise ValueError("a frozen encoder has no adapters: set adapter_rank=null, or frozen=false")
        return self


class Curve(Settings):
    """Platt scaling: a probability's logit is multiplied by `slope`, and `bias` is added."""

    slope: float = Field(gt=0)
    bias: float


class Calibration(Settings):
    """A curve for each kind of answer. A kind that has none keeps the model's own probability."""

    span: Curve | None = None
    yes_no: Curve | None = None
    not_found: Curve | None = None


class CitingConfig(JointConfig):
    """For one that also scores each sentence alone."""

    abstain: bool = False  # Whether it learns to say that the paragraphs hold no answer.
    calibration: Calibration = Calibration()  # Fitted at the end of a run.

    @property
    def most_cited(self) -> int | None:
        return self.rules.cited_paragraphs

    @property
    def can_abstain(self) -> bool:
        return self.abstain
