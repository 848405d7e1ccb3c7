"""Draws one long sample."""

import time
from typing import Any

from harness.protocol import serve

import samestep


def main(model: str, tokens: int) -> dict[str, Any]:
    loaded = samestep.Model(model)
    began = time.perf_counter()
    ((sample,),) = loaded.generate([[1]], max_new_tokens=tokens)
    return {"seconds": time.perf_counter() - began, "tokens": len(sample.token_ids)}


if __name__ == "__main__":
    serve(main)
