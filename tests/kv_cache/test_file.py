"""Saving, loading and forking."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nosa_tune
from nosa_tune import InputError
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import METHODS, infinigen
from nosa_tune.utils.drafts import replacing, write_file
from tests.support import checkpoints
from tests.support.models import assert_same_logits, prompt, tiny

pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_loaded_cache_goes_on_as_the_saved_one_does(tmp_path, monkeypatch, method, offload):
    saver, loader = tiny(method, offload), tiny(method, not offload)
    monkeypatch.setattr(infinigen, "CALIBRATION_TOKENS", 100)
    cache = saver.prefill([prompt(527), prompt(448, seed=1), prompt(5)]).cache
    cache.save(tmp_path / "a")
    loaded = loader.load_cache(tmp_path / "a")
    assert loaded.lengths == [527, 448, 5]
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "read", None)
        assert loader.generate(cache=loaded, max_new_tokens=5) == saver.generate(
            cache=cache, max_new_tokens=5
        )
    loaded.save(tmp_path / "a")  # with a last token that has had no step
    more, loaded = [prompt(150, seed) for seed in range(3)], saver.load_cache(tmp_path / "a")
    assert torch.equal(
        *(saver.prefill(more, cache=one, logits_to_keep=9).logits for one in (loaded, cache))
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize("method", METHODS)
def test_a_file_holds_nothing_of_forgotten_text(tmp_path, monkeypatch, method):
    model = tiny(method)
    monkeypatch.setattr(infinigen, "CALIBRATION_TOKENS", 100)
    for seed in (1, 2):
        cache = model.prefill([prompt(137) + prompt(200, seed)]).cache
        cache.truncate(137)
        cache.save(tmp_path / str(seed))
    first, second = (load_file(tmp_path / name) for name in "12")
    assert [name for name in first | second if not torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize("length", [512, 520, 575])
@pytest.mark.parametrize("method", ["sparse", "sparda"])
def test_a_fork_answers_questions_as_whole_prompts_do(method, length):
    model, document, questions = (
        tiny(method, True),
        prompt(length),
        [prompt(140 + seed, seed) for seed in range(3)],
    )
    cache = model.prefill([document]).cache
    got = model.prefill(questions, cache=cache.fork(3), logits_to_keep=9).logits
    assert_same_logits(
        got, model.prefill([document + one for one in questions], logits_to_keep=9).logits
    )
    assert cache.lengths == [length]
    assert model.prefill([[1], [2, 3]]).cache.fork(2).lengths == [1, 1, 2, 2]


def test_a_cache_from_other_weights_or_settings_is_refused_by_name(tmp_path):
    tensors = checkpoints.tiny_tensors()[0]
    ours = checkpoints.write(tmp_path / "ours", tensors)
    nosa_tune.load(ours).prefill([prompt(70)]).cache.save(path := tmp_path / "a")
    assert nosa_tune.load(checkpoints.write(tmp_path / "same", tensors)).load_cache(
        path
    ).lengths == [70]
    tensors["model.layers.1.self_attn.k_proj.weight"][5, 7] *= 1.5
    others = {
        "method": {"method": "dense"},
        "budget": {"budget": "7,3,1,1"},
        "dtype": {"dtype": "fp16"},
    }
    others |= {"quantization": {"quantization": "fp8"}, "RoPE": {"rope_theta": 20000}}
    others["weights"] = {"model": checkpoints.write(tmp_path / "other", tensors)}
    for cause, options in others.items():
        with pytest.raises(InputError, match=f"differs from this model in its {cause}"):
            nosa_tune.load(**{"model": ours} | options).load_cache(path)


def test_a_file_that_is_not_a_whole_cache_is_refused(tmp_path):
    cache = tiny().prefill([prompt(70)]).cache
    cache.save(path := tmp_path / "a")
    tensors, header = (
        load_file(path),
        json.loads(safe_open(path, "pt").metadata()["nosa_tune_cache"]),
    )
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-100])
    save_file(tensors, tmp_path / "plain")
    for name, changes in {
        "newer": {"format": 3},
        "longer": {"read": [71]},
        "shorter": {"read": [3]},
    }.items():
        save_file(tensors, tmp_path / name, {"nosa_tune_cache": json.dumps(header | changes)})
    causes = {
        "cut": "truncated",
        "plain": "not a saved cache",
        "newer": "newer nosa-tune",
        "absent": "cannot read",
    }
    for name, cause in (causes | {"longer": "damaged", "shorter": "damaged"}).items():
        with pytest.raises(InputError, match=cause):
            tiny().load_cache(tmp_path / name)
    with pytest.raises(InputError, match="cannot write"):
        cache.save(tmp_path / "no folder" / "a")


def test_damage_to_any_part_of_a_file_is_refused(tmp_path):
    tiny().prefill([prompt(70)]).cache.save(path := tmp_path / "a", notes={"title": "mine"})
    whole, random = path.read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for at in [
        whole.index(b"mine"),
        len(whole) - 1,
        *random.integers(header, size=60),
        *random.integers(len(whole), size=40),
    ]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(InputError, match=r"damaged|not a saved cache|newer"):
            tiny().load_cache(path)


def test_a_cache_of_another_method_says_how_to_open_it(tmp_path):
    tiny().prefill([[1]]).cache.save(tmp_path / "a")
    with pytest.raises(InputError, match='method="sparse", or --method sparse'):
        tiny("dense").load_cache(tmp_path / "a")


def test_a_new_file_is_private_and_an_old_one_keeps_its_link_and_its_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    tiny().prefill([[1]]).cache.save(real)
    assert real.stat().st_mode & 0o777 == 0o600
    real.chmod(0o640)
    link.symlink_to(real)
    tiny().prefill([[1, 2]]).cache.save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, tiny().load_cache(real).lengths) == (
        True,
        0o640,
        [2],
    )
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="no regular file"):
        tiny().prefill([[1]]).cache.save(tmp_path / "pipe")


def test_a_killed_writer_leaves_nothing_for_good(tmp_path):
    (path := tmp_path / "a").write_text("old")
    program = f"""
import os, pathlib
from nosa_tune.utils.drafts import replacing
with replacing(pathlib.Path({str(path)!r})) as draft:
    draft.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
    tiny().prefill([[1]]).cache.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_second_writer_leaves_the_first_ones_draft_alone(tmp_path):
    path = tmp_path / "a"
    with replacing(path) as draft:
        draft.write(bytes(1 << 20))
        write_file(path, b"second")
        assert path.read_bytes() == b"second"
    assert path.read_bytes() == bytes(1 << 20)
    assert list(tmp_path.iterdir()) == [path]


def test_a_fork_takes_room_for_its_tokens_alone():
    cache = tiny().new_cache(max_len=100_000)
    tiny().prefill([prompt(64)], cache=cache)
    assert cache.fork(4)._contents.storage.capacities == [2] * 4
