"""What OpenAI's requests may hold, and its form of error."""

from typing import Annotated, Any, Literal

from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

MAX_CHOICES = 16
# Ignoring one of these would change the answer, so only the values that ask for nothing pass.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "echo": (),
    "suffix": ("",),
    "best_of": (1,),
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        message = message.encode(errors="backslashreplace").decode()  # it may quote the request
        self.status, self.body = (
            status,
            {"error": {"message": message, "type": kind, "param": param, "code": code}},
        )

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel, allow_inf_nan=False):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def as_list(cls, stop: Any) -> Any:
        return [] if stop in (None, "") else [stop] if isinstance(stop, str) else stop

    @model_validator(mode="before")
    @classmethod
    def refuse_unsupported(cls, fields: Any) -> Any:
        for name, harmless in UNSUPPORTED.items() if isinstance(fields, dict) else ():
            value = fields.get(name)
            if value is not None and value is not False and value not in harmless:
                raise ValueError(f"{name} is not supported")
        return fields


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def plain(self) -> dict[str, str]:
        text = (
            self.content
            if isinstance(self.content, str)
            else "\n".join(p.text for p in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(Request):
    messages: list[ChatMessage] = Field(min_length=1)


class CompletionRequest(Request):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)
