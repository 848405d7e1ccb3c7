title: Writing a recipe
intro: |
  A recipe is a YAML file in NeMo RL's format. Only the model and the training data are required.

  ```yaml
  policy:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 1e-5
    lr_schedule: constant
    generation: {max_new_tokens: 64}
  grpo: {num_prompts_per_step: 4, num_generations_per_prompt: 8, max_num_steps: 20}
  data:
    train: {data_path: questions.jsonl, input_key: question, output_key: answer}
  ```

  Each key is honoured, ignored with a stated reason, or refused before any work starts.
  `samestep plan RECIPE` shows the values in effect and the ignored keys. A relative path is tried
  from the working folder, then from the recipe's. A limit that the recipe sets wins over one that
  is only a default. If two limits that it sets conflict, the lower holds and a notice says so.

  | In a file | Meaning |
  |---|---|
  | `defaults: base.yaml`, or a list | Inherits from other recipes, relative to this file. Later parents win, then this file. Maps merge, and other values replace |
  | `_override_: true` | In a top-level section, discards the inherited section |
  | `${a.b}`, `${.b}` | The value of another key, or of a sibling, after overrides. Write `\${` for the literal text |
  | `${mul:a,b}` | Arithmetic on two values, with `add`, `sub`, `mul`, `div` or `max` |
  | `${oc.env:NAME,default}` | An environment variable |
  | `???` | A value that a child recipe or an override must supply |

  | On the command line | Meaning |
  |---|---|
  | `grpo.seed=1`, `++grpo.seed=1` | Sets a key, whether or not the recipe has it |
  | `+grpo.seed=1` | The same, but fails if the recipe already sets it |
  | `~grpo.seed` | Removes the recipe's value, so that the default applies |
  | `data.train.1.repeat=2` | Sets a key in an item of a list |
  | `"policy.generation.stop_strings=['</answer>']"` | Lists, maps and null are values too. Hydra's sweeps are not supported |

  **Secrets.** Pass an API key as `${oc.env:JUDGE_KEY}`. Your code gets the value, while the run's
  `recipe.yaml`, `samestep plan`, the report and W&B show the reference, and messages show
  `(hidden)`. A value counts as a secret if its variable or key has a word such as `KEY`, `TOKEN` or
  `PASSWORD` in its name, or if it looks like a credential. A secret typed into the recipe is shown
  as `???`. A resumed run may change a secret. Other text that a variable passes to your code or to
  NeMo Gym is hidden too, but may not change.

  **Resuming.** A run resumes only if the keys marked "must not change" below are the same. So must
  be the training rows, the model, the tokenizer, the chat template, the prompt files, and the code
  of rewards, tools and environments, with the files that this code imports or reads on import.
  Otherwise pass `--fresh` to start again, or set `checkpointing.allow_changes`.

  **Size limits.** A file may be UTF-8, UTF-16 or UTF-32, with up to 1 Mi characters, 32 levels of
  nesting and 256 references in one value. A recipe may expand to 128 files, 50,000 values, 16 Mi
  characters and 5,000 references, where a parent, alias or reference counts each time it is used.
  A recipe names Python code that runs with your rights, so read one as you would a script.
---
{}
