"""One GRPO step in plain PyTorch, on transformers' model, written from the formulas alone."""

from dataclasses import dataclass, field

import torch
from plain_routers import RouterOptions, Routers
from tiny_models import load_oracle


@dataclass
class Options:
    beta: float = 0.01
    kl_type: str = "k3"
    on_policy_kl: bool = False
    kl_in_reward: bool = False
    max_weight: float = 1.0  # The importance weight is 1 on-policy, until it is truncated.
    clip: tuple[float, float] = (0.2, 0.2)
    dual_clip: float | None = None
    token_level: bool = True
    variant: str = "ppo"  # Or gspo, cispo, reinforce.
    estimator: str = "grpo"
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    drop_truncated: bool = False
    max_grad_norm: float = float("inf")
    updates: int = 1
    passes: int = 1
    constant_length: int | None = None
    entropy_bonus: float = 0.0
    centre_only: bool = False  # Dr. GRPO's advantage: the reward less the whole group's mean.
    routers: RouterOptions = field(default_factory=RouterOptions)
    adamw: dict = field(default_factory=lambda: {"lr": 3e-3, "eps": 1e-8})


def _logprobs(model, prompt, ids, options):
    """Under the whole filter, and under temperature alone. Then the entropies."""
    logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
    logits = filtered = logits.float() / options.temperature
    if options.top_k:
        filtered = logits.masked_fill(
            logits < logits.topk(options.top_k).values[:, -1:], -torch.inf
        )
    if options.top_p < 1:
        ascending, order = filtered.detach().sort()
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - options.top_p
        filtered = filtered.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)
    index = torch.tensor(ids)[:, None]
    chosen = (each.log_softmax(-1).gather(1, index)[:, 0] for each in (filtered, logits))
    return *chosen, torch.distributions.Categorical(logits=logits).entropy()


def _kl(d, options):
    return {"k1": -d, "k2": d * d / 2, "k3": d.exp() - 1 - d}[options.kl_type]


def spread_of(rewards, others):
    if rewards.max() == rewards.min():
        return 1
    s, g = others.std() if len(others) > 1 else 0, rewards.std()
    return s + max((rewards.max() - rewards.min()) * (1 - 2 * s / g), 1e-6)


def _advantages(groups, old, frozen, options):
    """For each sample, a value for each token."""
    values = []
    for group in groups:
        rewards = torch.tensor(
            [sample["reward"] for sample in group["samples"]], dtype=torch.double
        )
        for i, reward in enumerate(rewards):
            others = torch.cat([rewards[:i], rewards[i + 1 :]])
            spread = spread_of(rewards, others)
            grpo = options.estimator == "grpo" and not options.centre_only
            values.append((reward - others.mean()) / spread if grpo else reward - rewards.mean())
    lengths = [len(logprobs) for logprobs in old]
    tokens = torch.stack(values).repeat_interleave(torch.tensor(lengths))
    if options.kl_in_reward:
        penalty = _kl(torch.cat(frozen) - torch.cat(old), options).clamp(-10, 10)
        tokens = tokens - options.beta * penalty
    if options.estimator != "grpo":
        tokens = (tokens - tokens.mean()) / tokens.std(correction=0)
    return tokens.float().split(lengths)


def _token_losses(current, unfiltered, entropy, old, reference, advantage, options):
    kept = current.isfinite()
    current, unfiltered, old, reference = (x[kept] for x in (current, unfiltered, old, reference))
    advantage = advantage[kept]
    log_ratio = current - old
    ratio = (log_ratio.mean().expand_as(old) if options.variant == "gspo" else log_ratio).exp()
    clamped = ratio.clamp(1 - options.clip[0], 1 + options.clip[1])
    loss = torch.maximum(-advantage * ratio, -advantage * clamped)
    if options.dual_clip:
        loss = torch.where(advantage < 0, loss.minimum(-advantage * options.dual_clip), loss)
    if options.variant == "cispo":
        loss = -advantage * clamped.detach() * current
    if options.variant == "reinforce":
        loss = -advantage * current
    weight = (unfiltered - (old if options.on_policy_kl else unfiltered.detach())).exp()
    penalty = (weight * _kl(reference - unfiltered, options)).clamp(-10, 10)
    loss = options.max_weight * loss - options.entropy_bonus * entropy[kept]
    return loss + (0 if options.kl_in_reward else options.beta) * penalty


def _policy_loss(model, rows, options):
    terms = [
        _token_losses(*_logprobs(model, prompt, sample["token_ids"], options), *rest, options)
        for (prompt, sample), *rest in rows
        if not (options.drop_truncated and sample["finish_reason"] == "length")
    ]
    if options.constant_length:
        return torch.cat(terms).sum() / (len(terms) * options.constant_length)
    means = [term.mean() for term in terms]
    return (torch.cat(terms) if options.token_level else torch.stack(means)).mean()


def first_loss(model, groups):
    """A loss with the gradient of a step's first update, without a KL term."""
    terms = [
        -sample["advantage"]
        * _logprobs(model, group["prompt_ids"], sample["token_ids"], Options())[0]
        for group in groups
        for sample in group["samples"]
    ]
    return torch.cat(terms).mean()


def train(folder, steps, options, model=None):
    """Replays logged rollouts. Returns the model, its optimizer, and each step's metrics."""
    model, reference = model or load_oracle(folder), load_oracle(folder)
    optimizer = torch.optim.AdamW(model.parameters(), **options.adamw)
    routers = Routers(model, options.routers)
    history = []
    for groups in steps:
        samples = [(group["prompt_ids"], sample) for group in groups for sample in group["samples"]]
        routers.begin_rollout()
        with torch.no_grad():
            old = [_logprobs(model, p, s["token_ids"], options)[0] for p, s in samples]
            frozen = [_logprobs(reference, p, s["token_ids"], options)[1] for p, s in samples]
        rows = list(
            zip(samples, old, frozen, _advantages(groups, old, frozen, options), strict=True)
        )
        size = len(rows) // options.updates
        losses = []
        for first in [*range(0, len(rows), size)] * options.passes:
            loss = _policy_loss(model, rows[first : first + size], options)
            optimizer.zero_grad()
            (loss + routers.balance_loss()).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm)
            optimizer.step()
            routers.end_update()
            losses.append(loss.item())
        metrics = {"train/loss": sum(losses) / len(losses), "train/grad_norm": norm.item()}
        history.append(metrics | routers.metrics())
    return model, optimizer, history
