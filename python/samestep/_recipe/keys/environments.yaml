title: Rewards and environments
intro: |
  A dataset's `env_name` chooses the section of `env` that scores its samples. Sections that no
  dataset uses are ignored. See [Rewards](../rewards.md) and [Agents](../agents.md).

  ```yaml
  data:
    default: {env_name: python}
  env:
    python:
      reward: ["samestep.rewards:math", "rewards.py:brief"]
      reward_weights: [1.0, 0.1]
  ```
---
env.math.math_verify_impl:
  type: hf_math_verify|dapo_math_verify
  default: hf_math_verify
  help: The checker that scores a reply 1 if it gives the row's answer, and otherwise 0. The first
    compares expressions with Hugging Face's math-verify, and the second follows DAPO's rules for
    the last `Answer:` line in the reply's final 300 characters.
env.python.reward:
  type: text|texts
  help: One or more reward functions with TRL's signature, as `file.py:function` or
    `module:function`. Each is called with one prompt's group, and returns a number or `None` for
    each sample.
env.python.reward_weights:
  type: numbers
  if_unset: 1 for each function
  help: One weight for each reward function. A sample's reward is the weighted sum.
env.{math,python,agent}.num_workers:
  type: count
  default: 8
  may_change: true
  help: Processes that run reward functions while sampling goes on, up to one for each core.
env.{python,agent}.concurrency:
  type: count
  if_unset: no limit
  may_change: true
  help: The most samples that `async` reward functions judge at once, in whole groups and never
    less than one. They share one event loop, so a semaphore of your own holds too.
env.{math,python,agent,sliding_puzzle_game}.timeout_s:
  type: positive
  default: 60.0
  may_change: true
  help: Seconds allowed for one call of a reward function or an environment's method, or for one
    turn's tool calls. Concurrent `async` calls time out when none has ended for this long. A reward
    call that fails or times out is tried once more, and an `async` one while no other runs. After
    that, or after a failure in an episode, the samples concerned are unscored.
env.{math,python,agent,sliding_puzzle_game,nemo_gym}.max_unscored_fraction:
  type: fraction
  default: 0.2
  may_change: true
  help: If more than this share of a step or a validation is unscored, the run saves its last whole
    step and stops. With several environments, the lowest value that the recipe sets applies to all.

env.agent:
  unread_if: no agent
  refused_if:
    agent and .environment is null and .tools is off:
      needs an environment, as in "game.py:Game", or tools, as in ["tools.py:search"]
  help: Episodes of several turns, with any of tools, an environment and reward functions. Each
    episode runs in a process of its own, which is not a sandbox.
env.agent.environment:
  type: text
  help: A class or a factory, as `game.py:Game` or `module:Class`, that is called for each episode.
    Its `reset` may return text to add to the prompt. Its `step` takes a turn that calls no tool, and
    returns `(observation, reward, done)`. Without a `step`, its public methods are tools. What
    `step` and any `get_reward` give is added to the episode's reward.
env.agent.options:
  type: options
  default: {}
  ignored_if: {.environment is null: there is no env.agent.environment to take them}
  help: Keyword arguments for the environment's constructor.
env.agent.tools:
  type: text|texts
  help: Functions that the policy may call, as `tools.py:search`. It sees their names, docstrings
    and type hints. A turn without a call goes to the environment's `step`, or ends the episode.
env.agent.reward:
  type: text|texts
  help: Functions that score an episode, as in `env.python.reward`. They are required unless the
    environment gives rewards. A completion is the list of all messages after the prompt.
env.agent.reward_weights:
  type: numbers
  if_unset: 1 for each function
  help: One weight for each reward function.
env.agent.stop_strings:
  type: texts
  help: Text that ends a turn, but not the episode.

env.sliding_puzzle_game:
  unread_if: no puzzle
  help: >
    A built-in game, in which the policy moves the gap with `<action>up</action>` and the like, and
    scores 1 for solving the board. As in NeMo RL, a recipe that has this section,
    `grpo.max_rollout_turns` above 1 and only single-turn datasets plays generated puzzles instead.
env.sliding_puzzle_game.cfg.game_config.size:
  type: count
  default: 3
  refused_if: {it is below 2: must be at least 2}
  help: Tiles along each side of the board.
env.sliding_puzzle_game.cfg.game_config.shuffle_moves:
  type: count
  default: 10
  help: Random legal moves that shuffle the board, which can therefore always be solved.
env.sliding_puzzle_game.cfg.max_moves:
  type: count
  default: 30
  help: The most moves in an episode, counting turns without a legal one. The default rises to
    `grpo.max_rollout_turns` if that is higher.
