title: NeMo Gym
intro: |
  NeMo Gym's agents play whole episodes with their own tools and verifiers, and call the run's server
  for each turn. A row holds `responses_create_params`, an OpenAI Responses request, and goes to the
  agent that its `agent_ref.name` or `task_source` names, or else to the only one. See
  [Agents](../agents.md).

  ```yaml
  env:
    should_use_nemo_gym: true
    nemo_gym:
      config_paths:
        - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
        - resources_servers/workplace_assistant/configs/workplace_assistant.yaml
  ```
---
env.should_use_nemo_gym:
  type: flag|null
  default: false
  may_change: true
  on_resume: may change only if each dataset keeps its environment
  help: Sends every dataset to NeMo Gym, whatever its `env_name` says.
env.should_mask_flagged_samples:
  type: flag
  default: true
  ignored_if: no gym
  help: Leaves an episode out of the loss if Gym's result sets `mask_sample` or
    `instance_config.mask_sample`.
grpo.invalid_tool_call_advantage:
  type: number
  <<: &judges_gyms_turns
    ignored_if: no gym
    refused_if: {it is set as written and no gym: needs a dataset of NeMo Gym's; set it to null}
  help: Replaces the advantage of a turn whose text holds a tool call that could not be parsed. That
    is one of `env.nemo_gym.invalid_tool_call_patterns`, by default `<tool_call>`, `<function_call>`
    and their closing tags.
grpo.malformed_thinking_advantage:
  type: number
  <<: *judges_gyms_turns
  help: Replaces the advantage of a turn that has a thinking tag in its answer, or that is only
    reasoning and has a tag twice. `env.nemo_gym.thinking_tags` names the tags, by default `<think>`
    and `</think>`.

env.nemo_gym:
  unread_if: no gym
  help: >
    Keys that are not listed here are passed to Gym as its configuration. Write `\${...}` for what
    Gym is to interpolate. `server_spinup_timeout_seconds` is the wait for Gym's servers (600, or 60
    when attaching, and 0 for no limit), and `nemo_gym_log_dir` keeps their logs. A Gym that Samestep
    starts listens only on loopback, with its exporters off. A resumed run may change Gym's
    addresses, ports, folders and API keys, but not its other settings.
env.nemo_gym.url:
  type: url
  may_change: true
  help: The head server of a running Gym to attach to, instead of starting one. Give that Gym the
    run's server as its `policy_base_url`, and so fix `policy.generation.http_server.port`.
env.nemo_gym.venv:
  type: text
  if_unset: "`build/gym`"
  may_change: true
  ignored_if: {.url is set: env.nemo_gym.url names a Gym that is already running}
  help: The folder in which `make gym` installed Gym.
env.nemo_gym.timeout_s:
  type: positive
  if_unset: 600, not counting time in which the policy has requests to answer
  may_change: true
  help: Seconds allowed for one episode, including its sampling. A late episode is unscored.
env.nemo_gym.num_samples_in_parallel:
  type: count
  if_unset: the server's `max_queue`, or with `timeout_s` what the ranks decode at once (at least 256)
  may_change: true
  help: Episodes that are open at once. Each takes two file descriptors.
env.nemo_gym.is_trajectory_collection:
  type: flag
  may_change: true
  refused_if:
    it is on:
      true needs a run that only collects, which Samestep does not support; use `samestep eval`
  help: NeMo RL's mode for sampling without training. Use `samestep eval` instead.

# Gym's own keys, where Samestep overrules them or a resumed run may change them.
env.nemo_gym.{default_host,head_server}:
  may_change: true
  ignored_if: &loopback {env.nemo_gym.url is null: a Gym that Samestep starts listens only on loopback}
env.nemo_gym.{use_absolute_ip,ray_head_node_address}: {ignored_if: *loopback}
env.nemo_gym.policy_{base_url,model_name,api_key}:
  ignored_if: {env.nemo_gym.url is null: Samestep tells Gym where its policy is}
env.nemo_gym.{wandb_project,mlflow_tracking_uri}:
  ignored_if: {env.nemo_gym.url is null: Gym's own exporters are off}
env.nemo_gym.{port_range_low,port_range_high,server_spinup_timeout_seconds}: {may_change: true}
env.nemo_gym.{nemo_gym_log_dir,uv_venv_dir,uv_cache_dir}: {may_change: true}
env.nemo_gym.{skip_venv_if_present,hf_token}: {may_change: true}

env.nemo_gym.effort_levels:
  help: Rewards brevity in the rows that ask for it. With n tokens in the episode's last turn, let
    b = min(1, `low_weight` × (1 − n / `low_ub`)). A positive b multiplies the reward by 1 + b, and
    a negative b adds `low_penalty` × b. This applies in validation too, and before the penalties.
env.nemo_gym.effort_levels.low_weight:
  type: number
  default: 0.0
  help: The strength of the effect. Unless it is positive, no reward changes.
env.nemo_gym.effort_levels.low_penalty:
  type: number
  default: 1.0
  help: The weight of the penalty for a turn that is longer than `low_ub`.
env.nemo_gym.effort_levels.low_ub:
  type: count
  default: 64000
  help: The length at which the bonus turns into a penalty.
env.nemo_gym.effort_levels.low_string:
  type: text_or_empty
  default: ""
  help: Marks the rows whose last user message contains it. If it is empty, no reward changes.

reward_penalties:
  ignored_if: no gym
  help: Each of these sets the reward of a faulty episode to 0, by NeMo RL's rules.
reward_penalties.penalize_duplicated_reasoning:
  <<: &penalty
    type: flag
    default: false
    refused_if: {it is on as written and no gym: needs a dataset of NeMo Gym's; set it to false}
  help: Penalises an answer that is the same as the reasoning just before it.
reward_penalties.penalize_empty_final_answer:
  <<: *penalty
  help: Penalises a blank or missing last answer, unless the episode ends in a tool call.
reward_penalties.penalize_unwanted_tokens:
  <<: *penalty
  needs: .token_ids.unwanted is on
  help: Penalises an episode that sampled one of the unwanted tokens.
reward_penalties.penalize_malformed_think_tag:
  <<: *penalty
  help: Penalises a turn that has malformed thinking, writes the opening tag, or does not close
    exactly the thought that its prompt left open. Use it only with a chat template that opens the
    thought itself, since with Qwen3's every thinking turn would be penalised.
reward_penalties.token_ids: {unread_if: no gym}
reward_penalties.token_ids.unwanted:
  type: ids
  help: The tokens that `penalize_unwanted_tokens` looks for.
reward_penalties.token_ids.think_open:
  type: natural
  help: The token that opens a thought. It is needed if the tag does not encode to one token.
reward_penalties.token_ids.think_close:
  type: natural
  help: The token that closes a thought. It is needed if the tag does not encode to one token.
