"""One launched rank: loads its experts, runs one MoE layer with the other ranks, and saves the result."""

import sys

import numpy as np
import paddle

import fd_loader as fd

PREFIX = "model.layers.1.mlp"


def moe(weights, tokens, takes):
    """The outputs of the experts for which `takes(expert, token)` holds, with top-2 routing."""
    scores, chosen = paddle.topk(paddle.nn.functional.softmax(tokens @ weights[f"{PREFIX}.gate.weight"]), 2)
    total = paddle.zeros_like(tokens)
    for token, experts in enumerate(chosen.tolist()):
        for place, expert in enumerate(experts):
            if takes(expert, token):
                gate, up, down = (weights[f"{PREFIX}.experts.{expert}.{n}_proj.weight"] for n in ("gate", "up", "down"))
                hidden = paddle.nn.functional.silu(tokens[token] @ gate) * (tokens[token] @ up)
                total[token] += scores[token, place] * (hidden @ down)
    return total


def main(folder, results):
    rank = fd.Placement.from_env(enable_expert_parallel=True, redundant_experts=4)
    weights = fd.load(fd.plan(fd.agree(folder, rank), rank, dtype="float32", orientation="paddle"))

    def takes(expert, token):
        slots = range(expert, 12, 8)  # an expert's copies take the tokens in turn
        return slots[token % len(slots)] // 3 == rank.ep_rank

    total = moe(weights, paddle.to_tensor(np.load(f"{results}/tokens.npy")), takes)
    paddle.distributed.all_reduce(total)
    np.save(f"{results}/{rank.ep_rank}.npy", total.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
