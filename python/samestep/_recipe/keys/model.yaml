title: Model, lengths and batches
intro: |
  The policy is the model being trained. No code from a model's folder is ever run, and pickled
  weights are never opened. See [Models](../models.md) for the supported families.
---
policy.model_name:
  type: text
  to_engine: false
  if_unset: none, it is required
  refused_if: {it is null: "is required: a hub name or a folder"}
  help: A model's name on the Hugging Face hub, or the folder of a model, a PEFT adapter or a
    checkpoint.
policy.hf_config_overrides:
  type: options
  default: {}
  help: Values that replace those in the model's `config.json`.
policy.precision:
  type: bfloat16|float32
  default: bfloat16
  help: The precision of the weights that sampler and trainer compute with. Master weights and
    optimizer state are always FP32.
policy.max_total_sequence_length:
  type: count
  default: 512
  if_unset: 512, or enough for the other lengths that are set
  help: >
    The most tokens in a sample, including its prompt. If it is unset, a sampler backend's own limit
    is used. Failing that, a recipe that sets a reply length, a prompt length above 512 or a number
    of turns gets prompt + turns × reply + (turns − 1) × 512, with 512 for an unset length and 10
    turns for NeMo Gym. SFT and DPO get 2,048. Either is cut to the model's `max_position_embeddings`.
policy.train_global_batch_size:
  type: count
  default: ${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}
  help: Samples in one optimizer update. It must divide the samples of a step. With a smaller batch
    a step makes several updates, and all but the first are off-policy. In SFT and DPO it is the
    rows of a step, and defaults to 32.
policy.train_micro_batch_size:
  type: count
  default: 4
  may_change: true
  to_engine: false
  help: How many full-length samples fit in one forward and backward pass. It changes memory use,
    and gradients only by rounding. When Samestep derives a total length above 512, it lowers this
    default to keep about 2,048 tokens in a pass.
policy.logprob_batch_size:
  type: count
  default: ${policy.train_micro_batch_size}
  may_change: true
  to_engine: false
  help: How many full-length samples fit in a pass that computes logprobs without gradients.
policy.logprob_chunk_size:
  type: count
  if_unset: 256 on a CPU, and 2048 on a GPU
  may_change: true
  help: Token positions whose logits are held in memory at once, in the backward pass too.
policy.activation_checkpointing:
  type: flag
  if_unset: false
  may_change: true
  help: Keeps only each block's input and recomputes the rest in the backward pass, which saves
    memory and costs a second forward pass.

policy.sequence_packing:
  may_change: true
  to_engine: false
  always_check_spelling: true
  ignored_if: [policy.sequence_packing is not enabled, policy.dynamic_batching is enabled]
  help: Samples are always packed without padding. This section sizes micro-batches in tokens.
policy.sequence_packing.enabled:
  type: flag
  default: true
  help: Whether the token limits of this section apply. Otherwise their defaults do.
policy.{sequence_packing,dynamic_batching}.train_mb_tokens:
  type: count
  default: ${mul:${policy.max_total_sequence_length},${policy.train_micro_batch_size}}
  help: Tokens whose activations are kept for one backward pass. A prompt counts once for all the
    samples of its group.
policy.{sequence_packing,dynamic_batching}.logprob_mb_tokens:
  type: count
  default: ${mul:${policy.max_total_sequence_length},${policy.logprob_batch_size}}
  help: Tokens in a pass that computes logprobs without gradients.

policy.dynamic_batching:
  may_change: true
  to_engine: false
  always_check_spelling: true
  ignored_if: policy.dynamic_batching is not enabled
  help: NeMo RL's other way to size micro-batches. It takes the same two limits.
policy.dynamic_batching.enabled:
  type: flag
  default: false
  help: Reads the token limits from this section instead of `policy.sequence_packing`.

policy.tokenizer:
  to_engine: false
  help: >
    A prompt is rendered by the chat template and then encoded. Control tokens such as `<|im_end|>`
    count as tokens in the template and in prompt files, but stay plain text in your data, so a
    question cannot end its own message.
policy.tokenizer.name:
  type: text
  default: ${policy.model_name}
  help: The hub name or folder of the tokenizer.
policy.tokenizer.chat_template:
  type: text|null
  default: default
  help: >
    `default` is the tokenizer's own template, null joins the messages as plain text, and any other
    value is Jinja source or the path of a `.jinja` file, which is exported with the model. A
    template runs in a sandbox that allows a short conversation 3 s of processor time and 256 MiB.
    It always sees the date 26 July 2024, so that a resumed run gets the same prompts.
policy.tokenizer.chat_template_kwargs:
  type: map
  help: Variables for the chat template, such as `enable_thinking`.
