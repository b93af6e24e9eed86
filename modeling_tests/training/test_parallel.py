import os

from ..helpers import ROOT, run_python


def test_two_processes_learn_what_one_does(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    out = run_python(
        *launch,
        "-m",
        "modeling_tests.training.two_processes",
        tmp_path,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert out.count("equal to one process") == 7
