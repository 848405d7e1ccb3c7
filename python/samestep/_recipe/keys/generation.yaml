title: Sampling
intro: The sampler generates the replies that are scored and trained on.
---
policy.generation.max_new_tokens:
  type: count
  default: ${policy.max_total_sequence_length}
  help: The most tokens in one reply, or in one turn of an episode. A sample also ends at
    `policy.max_total_sequence_length`.
policy.generation.temperature:
  type: nonnegative
  default: 1.0
  refused_if:
    it is 0 and no evaluation: must be a number above 0 in training, or a group's replies are alike
  help: The sampling temperature. The trainer applies it to its logprobs too. In `samestep eval` it
    may be 0, for one greedy reply to each prompt.
policy.generation.top_p:
  type: probability
  default: 1.0
  help: Samples from the smallest set of tokens that holds this much probability (nucleus sampling).
policy.generation.top_k:
  type: limit
  refused_if: &not_with_gym
    it is above 0 and gym: NeMo Gym's requests cannot carry it; set it to null
  help: Samples from this many of the likeliest tokens. Null, 0 and -1 mean no limit.
policy.generation.val_temperature:
  type: nonnegative
  default: ${policy.generation.temperature}
  ignored_if: no validation
  help: The temperature for validation. 0 is greedy decoding.
policy.generation.val_top_p:
  type: probability
  default: ${policy.generation.top_p}
  ignored_if: no validation
  help: The `top_p` for validation.
policy.generation.val_top_k:
  type: limit|null
  default: ${policy.generation.top_k}
  ignored_if: no validation
  refused_if: *not_with_gym
  help: The `top_k` for validation.
policy.generation.stop_token_ids:
  type: ids
  ignored_if: &gym_ends_turns {only_gym: NeMo Gym's requests say where a turn ends}
  help: Tokens that end a reply, besides the model's own end-of-sequence tokens.
policy.generation.stop_strings:
  type: texts
  ignored_if: *gym_ends_turns
  help: A reply ends as soon as it contains one of these strings.
policy.generation.ignore_eos:
  type: flag
  default: false
  ignored_if: *gym_ends_turns
  help: Ignores all stop tokens and stop strings, so that every reply runs to its length limit.
policy.generation.page_tokens:
  type: count
  default: 64
  may_change: true
  help: Tokens in one page of the KV cache, rounded up to a multiple of 32.
policy.generation.cache_tokens:
  type: count
  if_unset: a full batch, within an eighth of a host's memory or three quarters of a GPU's free memory
  may_change: true
  help: Tokens in the whole KV cache. It always has room for at least one sequence.
policy.generation.max_batch_tokens:
  type: count
  default: 2048
  may_change: true
  help: Tokens in one forward pass of the sampler. The default rises to `max_batch_sequences` if
    that is higher.
policy.generation.max_batch_sequences:
  type: count
  default: 256
  may_change: true
  help: Sequences in one forward pass of the sampler.

policy.generation.quantisation:
  ignored_if: no quantisation
  help: >
    The sampler can run on 8-bit weights, which are quantised again after each step, while training
    stays in BF16. Sampler and trainer then differ slightly, which `train/gen_kl_error` measures and
    importance sampling corrects. Embeddings, the head, norms, routers, convolutions and LoRA
    adapters are never quantised.
policy.generation.quantisation.format:
  type: fp8|mxfp8
  needs: {policy.precision is bfloat16: "quantised rollouts need policy.precision: bfloat16"}
  help: Turns quantisation on, with block-scaled FP8 or with MXFP8.
policy.generation.quantisation.keep_bf16:
  type: texts|null
  default: []
  help: Tensors whose checkpoint names contain one of these strings stay in BF16. The query, key and
    value projections are kept together, as are the gate and up projections.
policy.generation.quantisation.first_layers_in_bf16:
  type: layers|null
  default: 0
  help: How many of the first layers stay in BF16.
policy.generation.quantisation.last_layers_in_bf16:
  type: layers|null
  default: 0
  help: How many of the last layers stay in BF16.

policy.generation.http_server:
  may_change: true
  to_engine: false
  help: A run can serve its current weights over [OpenAI's API](../serving.md), and always does for
    NeMo Gym. Requests are answered during rollouts and validation, and wait in between.
policy.generation.http_server.enabled:
  type: flag
  default: false
  ignored_if: {gym: NeMo Gym always needs the server}
  help: Starts the server.
policy.generation.http_server.host:
  type: text
  default: 127.0.0.1
  ignored_if: no server
  help: The address to listen on. The server speaks plain HTTP.
policy.generation.http_server.port:
  type: port
  default: 0
  ignored_if: no server
  help: The port to listen on. 0 takes any free one.
policy.generation.http_server.api_key_env:
  type: text
  ignored_if: no server
  help: The name of an environment variable that holds the API key which clients must send.
policy.generation.http_server.max_queue:
  type: count
  default: ${max:4096,${mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}}}
  ignored_if: no server
  help: The most samples that requests may have waiting or running. A request beyond it gets status
    429. The default rises to `env.nemo_gym.num_samples_in_parallel` if that is higher.
policy.generation.http_server.tool_format:
  type: hermes|qwen3_coder|nemotron_json|mistral|olmo3|gemma4|glm47|deepseek_v3|harmony
  if_unset: the chat template's, or hermes if it has none of these
  ignored_if: no parsing
  help: How the model writes tool calls, for `env.agent` as well as the server. Qwen2.5, Qwen3
    and SmolLM3 use `hermes`. Qwen3-Coder, Qwen3.5 and Nemotron 3 use `qwen3_coder`, and Nemotron Nano
    v2 uses `nemotron_json`. gpt-oss uses `harmony`, and the other formats are named after their models.
policy.generation.http_server.reasoning:
  type: flag
  if_unset: false
  ignored_if: no parsing
  help: Moves the thought that opens a reply from `content` to `reasoning_content`, for
    `env.agent` as well as the server. A tool call inside that text is never run, either way.
