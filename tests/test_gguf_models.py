"""A GGUF file gives back the Hugging Face checkpoint that it was converted from."""

import json

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_models import MODELS, convert, original, write

import fd_loader as fd
from fd_loader.cli import main

PLACEMENTS = [
    fd.Placement(),
    fd.Placement(ep_size=2, ep_rank=1),
    fd.Placement(tp_size=2, tp_rank=1),
    fd.Placement(pp_size=2, pp_rank=1),
]


def arrays(tensors):
    return fd.load(tensors, framework="numpy", progress=False)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name, strict=True)


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, *original(request.param, folder)


@pytest.mark.parametrize("options", [{}, {"split_kv_b": False, "split_max_tensors": 7}], ids=["new", "old and split"])
def test_names_values_and_plans_are_the_originals(model, tmp_path, options):
    folder, config, tensors = model
    checkpoint = fd.open_checkpoint(convert(config, tensors, tmp_path / "m.gguf", **options))
    assert checkpoint.config.text("model_type") == config.model_type
    assert_same(arrays(checkpoint), tensors)
    for placement in PLACEMENTS:
        assert_same(arrays(fd.plan(checkpoint, placement)), arrays(fd.plan(folder, placement)))


@pytest.mark.parametrize("command", [["convert"], ["shard", "-tp", "2"]], ids=lambda command: command[0])
def test_what_is_written_from_gguf_has_the_config_to_be_cut(model, tmp_path, command):
    folder, config, tensors = model
    assert main([*command, str(convert(config, tensors, tmp_path / "m.gguf")), str(tmp_path / "out")]) == 0
    rank = fd.Placement(tp_size=2, tp_rank=1)
    assert_same(arrays(fd.plan(tmp_path / "out", rank)), arrays(fd.plan(folder, rank)))


@pytest.mark.parametrize("command", ["convert", "shard"])
def test_a_gguf_files_neighbours_are_not_copied_and_the_outputs_config_stays(tmp_path, command):
    path = write(tmp_path / "m.gguf", "llama", {"output_norm.weight": np.ones(4, np.float32)})
    (output := tmp_path / "out").mkdir()
    for file in (tmp_path / "config.json", tmp_path / "notes.txt", output / "config.json"):
        file.write_text(f'{{"in": "{file.parent.name}"}}')
    assert main([command, str(path), str(output)]) == 0
    assert (output / "config.json").read_text() == '{"in": "out"}'
    assert not (output / "notes.txt").exists()


def test_quantized_values_are_the_packages_and_cuts_commute_with_dequantizing(model, tmp_path):
    _, config, tensors = model
    checkpoint = fd.open_checkpoint(convert(config, tensors, tmp_path / "m.gguf", Type.Q4_0))

    def rounded(array):
        return gguf.dequantize(gguf.quantize(np.ascontiguousarray(array), Type.Q4_0), Type.Q4_0)

    expected = {name: rounded(a) if fd.block_type(checkpoint[name].dtype) else a for name, a in tensors.items()}
    for name in [name for name in tensors if "kv_b_proj" in name]:
        keys, values = np.split(tensors[name].reshape(2, 96, 96), [64], axis=1)
        expected[name] = np.hstack([rounded(keys.swapaxes(1, 2)).swapaxes(1, 2), rounded(values)]).reshape(192, 96)
    assert_same(arrays(fd.dequantize(checkpoint)), expected)
    for placement in PLACEMENTS:
        cut_first = fd.dequantize(fd.plan(checkpoint, placement))
        assert_same(arrays(cut_first), arrays(fd.plan(fd.dequantize(checkpoint), placement)))


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0], ids=lambda kind: kind.name)
def test_llama_equals_what_transformers_reads(tmp_path, kind):
    from transformers import AutoModelForCausalLM

    path = convert(*original("llama", tmp_path / "original"), tmp_path / "m.gguf", kind)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype="float32").state_dict()
    assert_same(arrays(fd.dequantize(fd.plan(path, dtype="float32"))), {k: v.numpy() for k, v in theirs.items()})


def test_llama_with_biases_and_a_tied_head(tmp_path):
    config, tensors = original("llama", tmp_path / "original", attention_bias=True, tie_word_embeddings=True)
    assert_same(arrays(fd.plan(convert(config, tensors, tmp_path / "m.gguf"))), tensors)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    config, tensors = original("qwen3_moe", folder / "original", num_attention_heads=4)
    return convert(config, tensors, folder / "m.gguf", Type.Q8_0)


def test_a_rank_reads_only_its_experts(qwen):
    planned = fd.plan(qwen, fd.Placement(ep_size=4, ep_rank=2))
    experts = {name: tensor for name, tensor in planned.items() if ".experts." in name}
    reads = []
    list(fd.stream(experts, framework="numpy", observer=lambda file, offset, data: reads.append(len(data))))
    assert reads == [64 * 2 * 34] * 6


def test_a_packed_vocabulary_is_padded_with_zeros(qwen):
    name = "model.embed_tokens.weight"
    stored, padded = fd.open_checkpoint(qwen)[name], fd.plan(qwen, pad_vocab=True)[name]
    rows = ((0, 32), (0, 0))
    np.testing.assert_array_equal(fd.dequantize(padded).numpy(), np.pad(fd.dequantize(stored).numpy(), rows))
    np.testing.assert_array_equal(padded.numpy().view(np.uint8), np.pad(stored.numpy().view(np.uint8), rows))


def test_cuts_and_transposes_that_break_blocks_are_refused(qwen):
    with pytest.raises(fd.LoaderError, match="down_proj.*cut through a Q8_0 block of 32.*TP sizes that work: 1, 2"):
        fd.plan(qwen, fd.Placement(tp_size=4))
    with pytest.raises(fd.LoaderError, match="packed as Q8_0 and cannot be transposed"):
        fd.plan(qwen, orientation="paddle")
    values, name = fd.dequantize(fd.open_checkpoint(qwen)), "model.layers.0.self_attn.q_proj.weight"
    np.testing.assert_array_equal(fd.plan(values, orientation="paddle")[name].numpy(), values[name].numpy().T)


def test_other_architectures_keep_their_names_and_are_not_cut_on_a_guess(tmp_path):
    name = "blk.0.ffn_up_exps.weight"
    tensors = {name: np.arange(256, dtype=np.float32).reshape(4, 8, 8)}
    path = write(tmp_path / "m.gguf", "granitemoe", tensors, lambda writer: writer.add_expert_count(4))
    assert_same(arrays(fd.plan(path)), tensors)
    assert_same(arrays(fd.plan(path, fd.Placement(ep_size=2, ep_rank=1))), {name: tensors[name][2:]})
    with pytest.raises(fd.LoaderError, match="ffn_up_exps.*no rule.*gguf/granitemoe"):
        fd.plan(path, fd.Placement(tp_size=2))


@pytest.mark.parametrize("architecture", ["glm4moe", "gpt-oss", "granitemoe"])
def test_the_experts_of_other_architectures_are_found(tmp_path, capsys, architecture):
    """With the tensors that the `gguf` package lists for each, and gpt-oss's biases and MXFP4 blocks."""
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    kind, rng = Type.MXFP4 if architecture == "gpt-oss" else Type.Q8_0, np.random.default_rng(0)
    stored = {}
    for name in (gguf.TENSOR_NAMES[each].format(bid=n) for each in gguf.MODEL_TENSORS[number] for n in range(2)):
        if name.endswith("_exps"):
            stored[f"{name}.weight"] = gguf.quantize(rng.random((4, 32, 32), np.float32), kind), kind
            stored |= {f"{name}.bias": rng.random((4, 32), np.float32)} if architecture == "gpt-oss" else {}
        elif name.endswith("exp_probs_b"):
            stored[f"{name}.bias"] = rng.random(4, np.float32)
        elif ".0.nextn." not in name:
            shape = (4, 32) if name.endswith("gate_inp") else (32,) if "norm" in name else (32, 32)
            stored[f"{name}.weight"] = rng.random(shape, np.float32)
    path = write(tmp_path / "m.gguf", architecture, stored, lambda to: (to.add_block_count(2), to.add_expert_count(4)))

    whole = arrays(fd.dequantize(fd.open_checkpoint(path)))
    second = {name: array[2:] if "_exps" in name else array for name, array in whole.items()}
    assert_same(arrays(fd.dequantize(fd.plan(path, fd.Placement(ep_size=2, ep_rank=1)))), second)
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["experts"] == [4]
    with fd.ExpertStore(path, budget=1 << 20, framework="numpy") as store:
        assert list(store.sizes) == [(layer, expert) for layer in range(2) for expert in range(4)]
        assert store.get(1, 3)["ffn_up_exps.weight"].tobytes() == stored["blk.1.ffn_up_exps.weight"][0][3].tobytes()


@pytest.mark.parametrize(
    ("architecture", "name", "shape", "complaint"),
    [
        ("llama", "attn_q", (6, 8), "do not make 2 heads"),
        ("deepseek2", "attn_k_b", (2, 8, 8), "needs both attn_k_b and attn_v_b"),
        ("qwen3moe", "ffn_up_exps", (8,), "should stack"),
    ],
)
def test_what_cannot_be_restored_is_refused(tmp_path, architecture, name, shape, complaint):
    tensors = {f"blk.0.{name}.weight": np.ones(shape, np.float32)}
    path = write(tmp_path / "m.gguf", architecture, tensors, lambda writer: writer.add_head_count(2))
    with pytest.raises(fd.LoaderError, match=f"m.gguf: blk.0.{name}.weight.*{complaint}"):
        fd.open_checkpoint(path)
