import pytest

from baichuan_hf.kernels.processors import HOST, Processor

# Plain LLVM stands in for their instructions, with the same lanes and tiles, so all run anywhere.
TWINS = {
    "avx512-vnni-bf16": Processor(16, 32, "vpdpbusd", has_bfloat16_dot=True, is_emulated=True),
    "avx-vnni": Processor(8, 16, "vpdpbusd", is_emulated=True),
    "arm": Processor(4, 32, "sdot", is_emulated=True),
}
PROCESSORS = [
    pytest.param(HOST, id="host"),
    *(pytest.param(twin, id=name, marks=pytest.mark.slow) for name, twin in TWINS.items()),
]


@pytest.fixture(scope="module", params=PROCESSORS)
def processor(request):
    return request.param
