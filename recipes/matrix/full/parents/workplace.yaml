# Gym's workplace assistant. Name its rows: data.train.data_path=FILE
policy:
  tokenizer: {chat_template: default}
  generation:
    http_server: {tool_format: qwen3_coder, reasoning: true}
checkpointing: {metric_name: null}
data:
  _override_: true
  train: {dataset_name: NemoGymDataset, data_path: workplace_assistant/train.jsonl, split_validation_size: 8}
env:
  should_use_nemo_gym: true
  nemo_gym:
    config_paths:
      - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
      - resources_servers/workplace_assistant/configs/workplace_assistant.yaml
