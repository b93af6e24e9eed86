"""What requests may hold, and OpenAI's form of error. A field that is not named here is refused."""

from typing import Annotated, ClassVar, Literal, Self

from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 20


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        message = message.encode(errors="backslashreplace").decode()  # it may quote the request
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)


class Strict(BaseModel, extra="forbid", allow_inf_nan=False):
    HARMLESS: ClassVar[dict[str, tuple | None]] = {}
    """Unsupported fields, with the values that ask for nothing. None stands for any value."""

    @model_validator(mode="before")
    @classmethod
    def drop_what_asks_for_nothing(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.HARMLESS.items():
            if name in fields and harmless is not None and fields[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        return {name: value for name, value in fields.items() if name not in cls.HARMLESS}


class StreamOptions(Strict):
    HARMLESS = {"include_obfuscation": None}

    include_usage: bool = False


class JsonSchema(Strict):
    HARMLESS = dict.fromkeys(("name", "description", "strict"))

    definition: dict = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def check_pairing(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema goes with the type "json_schema", and only with that')
        return self

    @property
    def definition(self) -> dict | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Request(Strict):
    HARMLESS = {
        **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key", "metadata")),
        **dict.fromkeys(("service_tier", "parallel_tool_calls")),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "store": (False,),
        "modalities": (["text"],),
        "suffix": ("",),
        "best_of": (1,),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    response_format: ResponseFormat = ResponseFormat()

    @field_validator("stop", mode="before")
    @classmethod
    def as_list(cls, stop: object) -> object:
        return [] if stop == "" else [stop] if isinstance(stop, str) else stop

    @property
    def budget(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    HARMLESS = dict.fromkeys(("tool_calls", "annotations"), ([],))

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


def plain_messages(messages: list[ChatMessage]) -> list[dict[str, str]]:
    """System and developer messages at the start are joined into one."""
    plain = [{"role": m.role.replace("developer", "system"), "content": m.text} for m in messages]
    leading = next((i for i, m in enumerate(plain) if m["role"] != "system"), len(plain))
    joined = "\n\n".join(message["content"] for message in plain[:leading])
    return [{"role": "system", "content": joined}] * bool(leading) + plain[leading:]


class ChatRequest(Request):
    HARMLESS = Request.HARMLESS | {"echo": (False,)}

    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"

    @model_validator(mode="after")
    def check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, if log-probabilities are wanted at all."""
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(Request):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)] | Literal[False] = False
    echo: bool = False

    @property
    def prompts(self) -> list:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is False else self.logprobs


class TokenizeRequest(Strict):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def check_one(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


class MarkdownRequest(Strict):
    text: str
