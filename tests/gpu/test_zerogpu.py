import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.accuracy import answer_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("subject", ["llama-1b"], indirect=True)
def test_leases_that_end_early_or_overlap_lose_no_accuracy(subject, tmp_path):
    script, file = Path(__file__).with_name("zerogpu_cases.py"), tmp_path / "results"
    subprocess.run([sys.executable, script, subject.folder, file], check=True)
    results = pickle.loads(file.read_bytes())

    for case, leases in (("seen", 0), ("unseen", 1)):
        message, spent = results.pop(case)
        assert "CUDA has been started in the Space's main process" in message and spent == leases
    held, spent = results.pop("held")
    assert spent == 1 and [output.leases[0].cold for output in held] == [True, True, False, False]
    subject.judge.check("two engines in one lease", map(answer_of, held))
    (renewed,), (killed,) = results["renewal"], results["kills"]
    assert len(renewed.leases) > 1 and len(renewed.outputs[0].token_ids) == 14_000
    assert len(killed.leases) > 1 and len(killed.outputs[0].token_ids) == 6000
    assert [output.num_cached_tokens for output in results["own function"]] == [0, 299]
    for label, outputs in results.items():
        assert all(lease.cold for output in outputs for lease in output.leases)
        subject.judge.check(label, map(answer_of, outputs))
