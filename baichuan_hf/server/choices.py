"""A completion's updates in the shapes of OpenAI's two APIs."""

from ..generation.jobs import Completion, TokenScore, Update
from .schemas import ChatRequest, CompletionRequest
from .service import Service

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ChatChoice:
    def __init__(self, service: Service, request: ChatRequest, job: Completion) -> None:
        self.service, self.request, self.job, self.is_first = service, request, job, True

    def shape(self, update: Update) -> dict:
        start = {"role": "assistant", "refusal": None} if self.is_first else {}
        message, self.is_first = start | {"content": update.text}, False
        scores = [score for score in update.scores if score.token not in self.job.end_ids]
        entries = [
            self.entry(*score[:2]) | {"top_logprobs": [self.entry(*pair) for pair in score.top]}
            for score in scores
        ]
        return {
            "delta" if self.request.stream else "message": message,
            "logprobs": {"content": entries, "refusal": None} if self.request.logprobs else None,
            "finish_reason": update.reason,
        }

    def entry(self, token: int, logprob: float) -> dict:
        data = self.service.token_bytes[token]
        return {"token": spelling(data), "logprob": max(LOWEST_LOGPROB, logprob), "bytes": [*data]}


class TextChoice:
    def __init__(self, service: Service, request: CompletionRequest, job: Completion) -> None:
        self.service, self.request, self.job, self.is_first = service, request, job, True
        self.offset = 0

    def shape(self, update: Update) -> dict:
        prompt = self.job.tokens[: self.job.prompt_length] if self.is_first else []
        before = self.service.tokenizer.backend_tokenizer.decode(prompt, skip_special_tokens=False)
        echoes, self.is_first = self.request.echo and self.is_first, False
        self.offset += 0 if echoes else len(before)
        logprobs = None
        if self.request.alternatives is not None:
            logprobs = self.table(prompt[:1] if echoes else [], update.scores)
        text = before + update.text if echoes else update.text
        return {"text": text, "logprobs": logprobs, "finish_reason": update.reason}

    def table(self, unscored: list[int], scores: list[TokenScore]) -> dict:
        """Nothing comes before a prompt's first token, so it has no score."""
        texts, offsets = self.service.token_bytes, []
        tokens = unscored + [score.token for score in scores]
        for token in tokens:
            offsets.append(self.offset)
            self.offset += sum(byte & 0xC0 != 0x80 for byte in texts[token])  # characters begun
        tops = [[(score.token, score.logprob), *reversed(score.top)] for score in scores]
        blanks: list = [None] * len(unscored)
        return {
            "tokens": [spelling(texts[token]) for token in tokens],
            "token_logprobs": blanks + [max(LOWEST_LOGPROB, score.logprob) for score in scores],
            "top_logprobs": blanks
            + [{spelling(texts[i]): max(LOWEST_LOGPROB, p) for i, p in top} for top in tops],
            "text_offset": offsets,
        }


def spelling(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
