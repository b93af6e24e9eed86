import pytest

from scripts import example_cache, example_shapes


@pytest.mark.parametrize("case", ["baichuan2-7b", "baichuan-13b"])
def test_cache_example(checkpoint, case, capsys):
    example_cache.main(checkpoint(case))
    assert capsys.readouterr().out.splitlines() == [
        f"fed {count}: 2 layers of 2, keys [1, 4, {length}, 16]"
        for count, length in ((3, 3), (1, 4), (1, 5))
    ]


def test_shapes_example(capsys):
    example_shapes.main()
    shapes = {line[:34].strip(): line[34:] for line in capsys.readouterr().out.splitlines()}
    assert shapes["model.layers.0.self_attn.W_pack"] == "[4, 30, 6144]"
    assert shapes["model.layers.0.mlp.gate_proj"] == "[4, 30, 554]"
    assert shapes["model.layers.15"] == "[4, 30, 2048]"
    assert shapes["lm_head"] == "[4, 30, 125696]"
    assert shapes["cached keys of each layer"] == "[4, 16, 30, 128]"
