"""How far a real model's logprobs are from those of transformers in FP32: agreement.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Add 17 and 25."]


@torch.no_grad()
def from_transformers(name: str, dtype: str, sequences: list[list[int]]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    rows = []
    for ids in map(torch.tensor, sequences):
        logits = model(ids[None]).logits[0, :-1].float()
        rows.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return torch.cat(rows)


def from_samestep(name: str, dtype: str, sequences: list[list[int]]) -> torch.Tensor:
    return torch.cat([*map(torch.tensor, samestep.Model(name, dtype).logprobs(sequences))])


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    encoded = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chats, add_generation_prompt=True
    )
    replies = [
        group[0] for group in samestep.Model(name).generate(encoded.input_ids, max_new_tokens=48)
    ]
    print(*(repr(reply.text) for reply in replies), sep="\n")
    sequences = [
        ids + reply.token_ids for ids, reply in zip(encoded.input_ids, replies, strict=True)
    ]

    exact = from_transformers(name, "float32", sequences)
    print(f"Over {len(exact)} tokens:")
    for source, dtype in [
        (from_samestep, "float32"),
        (from_samestep, "bfloat16"),
        (from_transformers, "bfloat16"),
    ]:
        error = (source(name, dtype, sequences) - exact).abs()
        print(
            f"{source.__name__:<18} {dtype:<9} mean {error.mean():.1e}  largest {error.max():.1e}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
