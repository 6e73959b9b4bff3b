"""PaddleFormers' models and files."""

import json
import shutil
from pathlib import Path

import numpy as np
from checkpoints import assert_same, loaded, run_python

import fd_loader as fd
from fd_loader.layouts.paddleformers.quirks import QUIRKS


def test_every_family_gets_the_parameters_and_logits_of_from_pretrained(tmp_path):
    run_python(Path(__file__).with_name("paddleformers_models.py"), tmp_path, *QUIRKS)


LOGITS = """
import sys
import numpy as np
import paddle
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
import fd_loader as fd

folder, output = sys.argv[1:]
config = LlamaConfig.from_pretrained(folder)
config.fuse_rms_norm = False  # it has no CPU kernel
config.pad_token_id = None
theirs = LlamaForCausalLM.from_pretrained(
    folder, config=config, dtype="float32", convert_from_hf=True, load_checkpoint_format="unified_checkpoint"
)
with paddle.LazyGuard():
    ours, plain = LlamaForCausalLM(config), LlamaForCausalLM(config)
fd.load_into(ours, fd.plan(folder, layout="paddleformers", dtype="float32"))
fd.load_into(plain, fd.plan(folder, dtype="float32", orientation="paddle"))
ids = paddle.to_tensor([[504, 3575, 282, 4649, 314]])  # The capital of France is
with paddle.no_grad():
    np.save(output, [model.eval()(input_ids=ids, return_dict=True).logits.numpy() for model in (ours, plain, theirs)])
"""


def test_smollm_in_paddleformers_gives_the_logits_of_from_pretrained(from_hub, tmp_path):
    snapshot = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    folder = tmp_path / "model"  # PaddleFormers may write into it
    folder.mkdir()
    shutil.copy(snapshot / "config.json", folder)
    (folder / "model.safetensors").symlink_to(snapshot / "model.safetensors")
    run_python("-c", LOGITS, folder, tmp_path / "logits.npy")
    ours, plain, theirs = np.load(tmp_path / "logits.npy")
    np.testing.assert_array_equal(plain, theirs)
    np.testing.assert_array_equal(ours, theirs)
    vocabulary = json.loads((snapshot / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    assert ours[0, -1].argmax() == vocabulary["ĠParis"]


BOTH_FORMS = """
import sys
import paddle
from paddleformers.transformers import Ernie4_5Config, Ernie4_5ForCausalLM

paddle.seed(0)
config = Ernie4_5Config(
    vocab_size=32, hidden_size=24, intermediate_size=40, num_hidden_layers=1, num_attention_heads=4,
    num_key_value_heads=2, head_dim=8, tie_word_embeddings=True, fuse_attention_qkv=True, fuse_attention_ffn=True,
)
model = Ernie4_5ForCausalLM(config)
model.save_pretrained(sys.argv[1] + "/fused", save_to_hf=False, save_checkpoint_format="")
model.save_pretrained(sys.argv[1] + "/apart")
"""


def test_a_fused_matrix_that_paddleformers_saved_is_cut_as_its_own_export_is(tmp_path):
    run_python("-c", BOTH_FORMS, tmp_path)
    assert any("qkv_proj" in name for name in fd.open_checkpoint(tmp_path / "fused"))
    assert not any("qkv_proj" in name for name in fd.open_checkpoint(tmp_path / "apart"))
    rank = fd.Placement(tp_size=2, tp_rank=1)
    fused, apart = (
        {
            name: a
            for name, a in loaded(fd.plan(tmp_path / form, rank, unfuse=True, orientation="torch")).items()
            if "_proj" in name
        }
        for form in ("fused", "apart")
    )
    assert_same(fused, {name: array.astype(fused[name].dtype) for name, array in apart.items()})
