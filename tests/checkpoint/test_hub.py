"""Checkpoints from the hub's cache, with the hub itself out of reach."""

import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError

from nosa_tune import CheckpointError, InputError, load
from tests.support.checkpoints import tiny_tensors, write
from tests.support.models import tiny

pytestmark = pytest.mark.usefixtures("references")
IDS = [[1, 2, 3]]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Gives the folder of a revision of someone/model."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def snapshot(revision, commit):
        repo = tmp_path / "models--someone--model"
        for folder in ("refs", "snapshots"):
            (repo / folder).mkdir(parents=True, exist_ok=True)
        (repo / "refs" / revision).write_text(commit * 40)
        return repo / "snapshots" / (commit * 40)

    return snapshot


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
def test_a_cached_repo_loads_and_generates_in_silence(cached, capfd, form):
    folder = write(cached("main", "a"), form=form)
    (folder / "model.fp16.safetensors").write_text("another variant")
    assert load("someone/model").generate(IDS, max_new_tokens=3) == tiny().generate(
        IDS, max_new_tokens=3
    )
    assert capfd.readouterr() == ("", "")


def test_shards_are_those_that_the_index_names(cached):
    folder = write(cached("main", "a"), shards=2)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-1", "second part"))
    shutil.move(folder / "model-1.safetensors", folder / "second part.safetensors")
    assert torch.equal(load("someone/model").prefill(IDS).logits, tiny().prefill(IDS).logits)


def test_a_revision(cached, tmp_path):
    write(cached("main", "a"), {name: 2 * tensor for name, tensor in tiny_tensors()[0].items()})
    folder = write(cached("v1", "b"))
    for revision in ("v1", "b" * 40):
        assert torch.equal(
            load("someone/model", revision=revision).prefill(IDS).logits, tiny().prefill(IDS).logits
        )
    assert not torch.equal(load("someone/model").prefill(IDS).logits, tiny().prefill(IDS).logits)
    for name in (folder, "tiny"):
        with pytest.raises(InputError, match="revision is for a hub id"):
            load(name, revision="v1")


def test_a_gated_repo_comes_with_advice(monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError.__new__(
            GatedRepoError, "401 Client Error.\n\nYou must be authenticated."
        )

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(CheckpointError, match=r"gated.*hf auth login"):
        load("someone/model")
