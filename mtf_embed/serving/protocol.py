"""The requests that the server accepts, and their limits."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_BODY_BYTES = 2**20
MAX_CHOICES = 256  # Prompts times `n`.
MAX_PROMPT_TOKENS = 2**16  # Over all choices.
MAX_NEW_TOKENS = 4096
MAX_LOGPROBS = 20
MAX_TOP_K = 1024  # Each further power of 4 would compile another program.
MAX_PENDING_CHOICES = 4096


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(_Strict):
    include_usage: bool = False


class CompletionRequest(_Strict):
    """null is the default, for every field."""

    model: str | None = None
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Extensions.
    top_k: Annotated[int, Field(le=MAX_TOP_K)] | None = None
    min_tokens: int | None = None
    no_repeat_ngram_size: int | None = None
    # Clients send these at their neutral values. No other is supported.
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[dict, Field(max_length=0)] | None = None


class TokenizeRequest(_Strict):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = False  # A prompt has none.


class DetokenizeRequest(_Strict):
    model: str | None = None
    tokens: list[int]
