"""Run by `test_vllm.py`. It does not import the package: vLLM must find the plugin itself."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def main(job, out):
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 400}
    options |= {"enable_prefix_caching": True, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    llm, results = LLM(**options | job["options"]), []
    prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
    for adapter in job["adapters"]:
        lora = {"lora_request": adapter and LoRARequest("tuned", 1, adapter)}
        scored = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), **lora)
        greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        results.append([])
        for first, second in zip(scored, llm.generate(prompts, greedy, **lora), strict=True):
            logprobs = [next(iter(entry.values())).logprob for entry in first.prompt_logprobs[1:]]
            results[-1].append((logprobs, second.outputs[0].token_ids, second.num_cached_tokens))
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
