"""PaddleFormers' models and files."""

import json
import shutil

import numpy as np
from checkpoints import run_python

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
    ours = LlamaForCausalLM(config)
fd.load_into(ours, fd.plan(folder, dtype="float32", orientation="paddle"))
ids = paddle.to_tensor([[504, 3575, 282, 4649, 314]])  # The capital of France is
with paddle.no_grad():
    np.save(output, [model.eval()(input_ids=ids, return_dict=True).logits.numpy() for model in (ours, theirs)])
"""


def test_smollm_in_paddleformers_gives_the_logits_of_from_pretrained(from_hub, tmp_path):
    snapshot = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    folder = tmp_path / "model"  # PaddleFormers may write into it
    folder.mkdir()
    shutil.copy(snapshot / "config.json", folder)
    (folder / "model.safetensors").symlink_to(snapshot / "model.safetensors")
    run_python("-c", LOGITS, folder, tmp_path / "logits.npy")
    ours, theirs = np.load(tmp_path / "logits.npy")
    np.testing.assert_array_equal(ours, theirs)
    vocabulary = json.loads((snapshot / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    assert ours[0, -1].argmax() == vocabulary["ĠParis"]
