"""The benchmark of calls runs, on `tiny`. Its times are not judged."""

from nosa_tune.benchmarks import calls


def test_every_measure_prints_its_figures(references, monkeypatch, capsys):
    monkeypatch.setattr(calls, "ANSWER_TOKENS", 3)
    calls.main([*calls.MEASURES, "--model=tiny", "--seqlen=448"])
    heading, *lines = capsys.readouterr().out.splitlines()
    assert "random weights" in heading
    assert {
        name: [pair.partition("=")[0] for pair in rest] for name, *rest in map(str.split, lines)
    } == {
        "start": ["first_s", "second_s"],
        "first-token": ["first_token_s", "newly_pinned_bytes"],
        "question": ["question_s"],
        "cache": ["prefill_s", "save_s", "load_s", "load_with_offload_s", "file_gib"],
        "transformers": ["sdpa_s", "nosa_tune_s"],
    }
