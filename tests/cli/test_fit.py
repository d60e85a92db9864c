import json

from tests.support.models import prompt


def test_it_prints_each_layers_accuracy_and_its_file_serves_sparda(run, folder, tmp_path):
    texts = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in texts:
        path.write_text(" ".join(f"w{token}" for token in prompt(500)))
    out = tmp_path / "indexer.safetensors"
    flags = ("--model", folder, "--out", out, "--budget=5,3,1,1")

    layers = json.loads(run("fit", *texts, *flags, "--json").out)["layers"]
    printed = run("fit", *texts, *flags)
    assert f"| 1 | {layers[1]['picks']:.0%} | {layers[1]['weight']:.0%} |" in " ".join(
        printed.out.split()
    )
    assert "Fitting layers" in printed.err
    assert "too short" in run("fit", texts[0], *flags).err

    judging = (
        "--model",
        folder,
        "--indexer",
        out,
        "--method=sparda",
        "--scored=9",
        "--needles=none",
        "--json",
    )
    _, sparda = json.loads(run("quality", texts[0], *judging).out)["results"]
    assert sparda["label"].startswith("sparda, 5 blocks")
