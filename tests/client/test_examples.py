"""The examples give the same results under byway as on native JAX, and take everyday input."""

import codecs
import importlib.util
import json
import re

import numpy as np
import pytest
from harness import ROOT, byway_run, native_run

EXAMPLES = ROOT / "examples"
TRAIN_LM = str(EXAMPLES / "train_lm.py")
GPT2 = str(EXAMPLES / "gpt2.py")
TEXT = "Un café crème, s'il vous plaît.\nDéjà prêt, à emporter.\n" * 20


@pytest.fixture(scope="module")
def train_lm():
    spec = importlib.util.spec_from_file_location("train_lm", TRAIN_LM)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_demo_learns_a_file_with_the_losses_of_native_jax(tmp_path):
    text, ours, native = (tmp_path / name for name in ("my text.txt", "byway.json", "native.json"))
    text.write_text(TEXT, encoding="utf-16", newline="\r\n")
    demo = [TRAIN_LM, "--text", str(text), "--steps", "40", "--losses"]
    output = byway_run([*demo, str(ours)]).stdout
    native_run([*demo, str(native)])

    losses = json.loads(ours.read_text())
    assert len(losses) == 40
    np.testing.assert_allclose(losses, json.loads(native.read_text()), rtol=1e-3, equal_nan=False)
    assert losses[-1] < losses[0] / 2
    assert "2 (data) x 2 (tensor)" in output
    assert "s'il vous plaît" in output.split(":\n\n")[1]


def test_demo_kills_a_worker_half_way_and_ends_as_if_it_had_not(tmp_path):
    text, killed, calm = (tmp_path / name for name in ("text.txt", "killed.json", "calm.json"))
    text.write_text(TEXT)
    demo = [TRAIN_LM, "--text", text, "--steps=40", "--losses"]
    done = byway_run([*demo, killed, "--kill-worker"])
    undisturbed = byway_run([*demo, calm], flags=["--recovery=off"])

    announcement = r"killing worker 1 \(process \d+\) after step 20\n"
    assert re.subn(announcement, "", done.stdout) == (undisturbed.stdout, 1)
    assert "has recovered from the loss of worker 1" in done.stderr
    assert len(json.loads(killed.read_text())) == 40
    assert killed.read_text() == calm.read_text()


def test_demo_kills_nothing_without_a_cluster():
    result = native_run([TRAIN_LM, "--kill-worker"], check=False)
    assert result.returncode == 1
    assert result.stderr.endswith("error: --kill-worker needs a byway cluster on this machine\n")


@pytest.mark.slow
def test_diloco_learns_on_all_slices_though_one_loses_its_worker(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog.\n" * 20)
    diloco = [EXAMPLES / "diloco.py", "--text", text, "--rounds=4", "--inner-steps=6"]
    done = byway_run([*diloco, "--lose-slice-in=2"], 3, 1, flags=["--slices=3"])
    undisturbed = byway_run(diloco, 3, 1, flags=["--slices=3", "--recovery=off"])

    assert "has recovered from the loss of worker 2" in done.stderr
    assert done.stdout.replace("killing a worker of slice 2\n", "") == undisturbed.stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+) on 3 slices", done.stdout)]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_a_run_fed_by_grain_loses_a_worker_and_sees_each_example_once():
    script = EXAMPLES / "grain_loading.py"
    done, undisturbed = byway_run([script, "--kill-at=20"]), byway_run([script])

    assert "has recovered from the loss of worker 1" in done.stderr
    losses, expected = (re.findall(r"step \d+: loss .*", run.stdout) for run in (done, undisturbed))
    assert len(losses) == 32 and losses == expected
    assert "2048 of 2048 examples were seen exactly once" in done.stdout
    one_batch = 64 * 1024 * 4
    assert int(re.search(r"(\d+) bytes passed through", done.stdout)[1]) < one_batch


@pytest.mark.slow
def test_gpt2_gives_the_tokens_and_losses_of_native_jax(tmp_path):
    def results(run):
        path = tmp_path / f"{run.__name__}.json"
        run([GPT2, "--new-tokens", "12", "--steps", "2", "--results", str(path)])
        return json.loads(path.read_text())

    ours, native = results(byway_run), results(native_run)
    assert len(ours["tokens"]) == 12
    assert ours["tokens"] == native["tokens"]
    for name in ("losses", "held_out_losses"):
        np.testing.assert_allclose(ours[name], native[name], rtol=1e-3, equal_nan=False)
    # Guessing among 50,257 tokens scores 10.8, and a miswired model does little better.
    before, after = ours["held_out_losses"]
    assert after < before < 5


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.encode("utf-8"), id="utf-8"),
        pytest.param(TEXT.encode("utf-8-sig"), id="utf-8 with mark"),
        pytest.param(codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"), id="utf-16-le with mark"),
        pytest.param(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), id="utf-16-be with mark"),
        pytest.param(TEXT.encode("utf-16-le"), id="utf-16-le"),
        pytest.param(TEXT.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(TEXT.encode("utf-32"), id="utf-32 with mark"),
        pytest.param(TEXT.encode("latin-1"), id="latin-1"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT.replace("\n", "\r").encode(), id="cr"),
    ],
)
def test_text_is_the_same_however_it_was_saved(train_lm, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert train_lm.read_text(tmp_path / "text") == TEXT


def test_utf8_that_was_cut_short_loses_only_its_last_character(train_lm, tmp_path):
    (tmp_path / "text").write_bytes((TEXT + "é").encode()[:-1])
    assert train_lm.read_text(tmp_path / "text") == TEXT + "\ufffd"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "too short: 0 characters"),
        (b"hello\n", "too short: 6 characters"),
        (bytes(range(256)) * 4 + bytes(64), "not a plain text file"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
    ],
    ids=["empty", "short", "binary", "broken utf-16"],
)
def test_unusable_text_is_refused(train_lm, tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(train_lm.InputError, match=message):
        train_lm.Corpus.from_text(train_lm.read_text(tmp_path / "text"))


def test_missing_file_is_named_without_a_traceback(tmp_path):
    result = native_run([TRAIN_LM, "--text", str(tmp_path / "absent.txt")], check=False)
    assert result.returncode == 1
    assert "absent.txt: No such file" in result.stderr
    assert "Traceback" not in result.stderr


def test_device_count_that_cannot_share_the_batch_is_refused(train_lm):
    with pytest.raises(train_lm.InputError, match="over 3 devices"):
        train_lm.make_mesh(range(3))
