title: Data
intro: |
  `data.train` is required and `data.validation` is optional. Each takes one dataset or a list, with
  the keys of `data.default`. Every row is checked and tokenised before training starts. See
  [Your data](../data.md).

  ```yaml
  data:
    train: {data_path: questions.jsonl, input_key: question, split_validation_size: 0.05}
    default: {prompt_file: prompt.txt, env_name: math}
  ```
---
data.shuffle:
  type: flag
  default: true
  help: Shuffles the training rows anew in each epoch.
data.max_input_seq_length:
  type: count|null
  default: ${policy.max_total_sequence_length}
  to_engine: false
  help: A prompt with this many tokens or more is skipped, and a notice counts those. The same holds
    for `policy.max_total_sequence_length`. In SFT and DPO, a row with more is skipped.
data.add_bos:
  type: flag
  default: true
  to_engine: false
  help: In SFT and DPO, a row begins with BOS wherever a prompt would. If false, none is added.
data.add_eos:
  type: flag
  default: true
  to_engine: false
  help: In SFT and DPO, adds the tokenizer's EOS to a row that ends otherwise, and trains on it.
data.add_generation_prompt:
  type: flag
  default: true
  to_engine: false
  help: If false, SFT and DPO also train on the header of each assistant turn.

data.default:
  to_engine: false
  help: Values for the keys that a dataset under `data.train` or `data.validation` leaves out.
data.default.data_path:
  type: text
  help: >
    A JSONL, JSON, CSV, TSV or Parquet file, a folder of those or one that `save_to_disk` wrote, or a
    dataset on the Hugging Face hub, whose loading script is never run. From Python it may be rows
    in memory. A file may be gzipped, and text may be UTF-8, UTF-16 or UTF-32. A
    row may take 256 MiB and nest 128 deep, a dataset may have 16,384 columns, and a compressed file
    may unpack to 256 MiB or 250 times its size, whichever is more.
data.default.dataset_name:
  type: text
  if_unset: "`ResponseDataset`, which is any rows"
  help: >
    A dataset whose hub name and columns are built in: `GSM8K`, `OpenMathInstruct-2`, `DeepScaler`,
    `DAPOMath17K`, `DAPOMathAIME2024` or `AIME2024`. Add a `data_path` to read a local copy.
    `PromptDataset` is any rows, in which a `prompt` column comes before the others, as in TRL.
    `sliding_puzzle` generates its rows, and `NemoGymDataset` sends its rows to NeMo Gym.
    SFT has `squad`, `tulu3_sft_mixture`, `OpenMathInstruct-2`, `GSM8K` and `openai_format`. DPO has
    `HelpSteer3`, `Tulu3Preference`, `BinaryPreferenceDataset` and `PreferenceDataset`.
data.default.subset:
  type: text
  help: The configuration of a hub dataset or folder.
data.default.split:
  type: text
  if_unset: train
  help: The split of a hub dataset, or in a folder the file of that name, such as `test.jsonl`. A
    single file is always read whole.
data.default.input_key:
  type: text
  if_unset: "`input`, `messages`, `prompt`, `question` or `conversations`"
  help: The column that holds the question, or a conversation in OpenAI's or ShareGPT's form. It
    matches in any letter case, and with spaces, hyphens or underscores.
data.default.output_key:
  type: text
  if_unset: "`output` or `answer`"
  help: The column that holds the answer, which only the `math` environment requires. `a.b` looks
    inside an object. If a row has no answer, a final assistant message serves as one.
data.default.{prompt_key,chat_key}:
  type: text
  help: NeMo RL's names for `input_key` in DPO and SFT.
data.default.{chosen_key,rejected_key}:
  type: text
  if_unset: "`chosen` and `rejected`"
  help: The columns that hold DPO's two replies.
data.default.prompt_file:
  type: text
  help: A text file in which `{}` stands for the question, or for a conversation's last user
    message. Double its other braces, as in `\boxed{{}}`. It may hold 16 Mi characters.
data.default.system_prompt:
  type: text_or_empty
  help: A system message for the rows that have none.
data.default.system_prompt_file:
  type: text
  help: The same from a text file, which is used as written.
data.default.env_name:
  type: text
  default: math
  help: The [environment](#rewards-and-environments) that scores this dataset, one of `math`,
    `python`, `agent`, `sliding_puzzle_game` and `nemo_gym`. With a teacher it may be `none`, which
    is distillation's default.
data.default.split_validation_size:
  type: nonnegative
  help: Holds out training questions for validation. A value below 1 is a fraction, and any other a
    count. Rows that repeat a held-out question, apart from case and spacing, are removed from all
    the training datasets.
data.default.seed:
  type: natural
  if_unset: "`grpo.seed`"
  help: Chooses the held-out questions, and the boards of generated puzzles.
data.default.repeat:
  type: count
  if_unset: 1
  help: Uses this many copies of the dataset. Rows are held out before they are repeated.
data.default.rows:
  type: count
  if_unset: 10,000, and for validation 256 or `grpo.max_val_samples` if that is more
  help: How many rows a generated dataset has. Other datasets ignore it.
data.default.processor:
  type: text|null
  default: math_hf_data_processor
  help: Accepted for NeMo RL's recipes, as `math_hf_data_processor`, `math_data_processor` or
    `sft_processor`.
