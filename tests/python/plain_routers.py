"""The balance loss, bias updates and router replay, as hooks on transformers' routers."""

from collections import defaultdict
from dataclasses import dataclass

import torch


@dataclass
class RouterOptions:
    balance: str = "none"
    coefficient: float = 0.0
    bias_rate: float = 0.0
    replay: bool = False


class Routers:
    """Sees one whole sample in each forward pass, so nothing is shared and nothing is padded."""

    def __init__(self, model, options):
        self.options = options
        self.top_k = getattr(model.config, "num_experts_per_tok", 0) or getattr(
            model.config, "top_k_experts", 0
        )
        model.register_forward_pre_hook(self._see_sample)
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(self._see_router)

    def begin_rollout(self):
        self.sampled = {}
        self.passes = defaultdict(list)
        self.loads = defaultdict(int)
        self.losses = []

    def _see_sample(self, _, arguments):
        self.sample = tuple(arguments[0][0].tolist())

    def _see_router(self, router, _, outputs):
        [logits] = [x for x in outputs if x.shape[-1] != self.top_k]
        [ids] = [x for x in outputs if not x.is_floating_point()]
        if self.options.replay:
            ids = self.sampled.setdefault((router, self.sample), ids)
            weights = _scores(router, logits).gather(1, ids)
            weights = weights / weights.sum(1, keepdim=True)
            outputs = logits, weights * getattr(router, "routed_scaling_factor", 1), ids
        if torch.is_grad_enabled():
            self.passes[router].append((logits, ids))
        return outputs

    def _switch_loss(self, router, logits):
        scores = _scores(router, logits)
        probabilities = scores / scores.sum(1, keepdim=True)
        shares = _count(logits.topk(self.top_k).indices, logits) / (len(logits) * self.top_k)
        return logits.shape[1] * (shares * probabilities.mean(0)).sum()

    def balance_loss(self):
        if self.options.balance == "none":
            return 0
        layers = []
        for router, passes in self.passes.items():
            parts = [logits for logits, _ in passes]
            parts = parts if self.options.balance == "seq_aux_loss" else [torch.cat(parts)]
            layers.append(torch.stack([self._switch_loss(router, part) for part in parts]).mean())
        self.losses.append(torch.stack(layers).mean().item())
        return self.options.coefficient * sum(layers)

    def end_update(self):
        for router, passes in self.passes.items():
            counts = sum(_count(ids, logits) for logits, ids in passes).double()
            self.loads[router] += counts
            if hasattr(router, "e_score_correction_bias"):
                change = self.options.bias_rate * (counts.mean() - counts).sign()
                router.e_score_correction_bias.data += change
        self.passes.clear()

    def metrics(self):
        if not self.loads:
            return {}
        loads = torch.stack([counts / counts.mean() for counts in self.loads.values()])
        metrics = {
            "moe/max_expert_load": loads.max().item(),
            "moe/min_expert_load": loads.min().item(),
            "moe/idle_expert_fraction": (loads == 0).double().mean().item(),
        }
        if self.losses:
            metrics["moe/load_balancing_loss"] = sum(self.losses) / len(self.losses)
        return metrics


def _scores(router, logits):
    return logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(1)


def _count(ids, logits):
    return ids.flatten().bincount(minlength=logits.shape[1])
