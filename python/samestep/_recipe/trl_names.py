"""What TRL's arguments are called here. They only ever appear in messages."""

KEYS = {
    "model_name_or_path": "policy.model_name",
    "teacher_model": "teacher.model_name",
    "processing_class": "policy.tokenizer.name",
    "chat_template_path": "policy.tokenizer.chat_template",
    "train_dataset": "data.train.data_path",
    "eval_dataset": "data.validation.data_path",
    "reward_funcs": "env.python.reward",
    "environment_factory": "env.agent.environment",
    "max_tool_calling_iterations": "grpo.max_rollout_turns",
    "peft_config": "policy.lora",
    "r": "policy.lora.rank",
    "target_modules": "policy.lora.targets",
    "lora_r": "policy.lora.rank",
    "lora_alpha": "policy.lora.alpha",
    "lora_target_modules": "policy.lora.targets",
    "num_generations": "grpo.num_generations_per_prompt",
    "generation_batch_size": "grpo.num_prompts_per_step",
    "per_device_train_batch_size": "grpo.num_prompts_per_step",
    "gradient_accumulation_steps": "grpo.num_prompts_per_step",
    "num_iterations": "grpo.passes_per_rollout",
    "max_steps": "grpo.max_num_steps",
    "num_train_epochs": "grpo.max_num_epochs",
    "max_completion_length": "policy.generation.max_new_tokens",
    "max_length": "policy.max_total_sequence_length",
    "beta": "loss_fn.reference_policy_kl_penalty",
    "epsilon": "loss_fn.ratio_clip_min",
    "epsilon_high": "loss_fn.ratio_clip_max",
    "entropy_coef": "loss_fn.entropy_bonus",
    "importance_sampling_level": "loss_fn.sequence_level_importance_ratios",
    "scale_rewards": "grpo.normalize_rewards",
    "mask_truncated_completions": "grpo.overlong_filtering",
    "learning_rate": "policy.lr",
    "lr_scheduler_type": "policy.lr_schedule",
    "bf16": "policy.precision",
    "gradient_checkpointing": "policy.activation_checkpointing",
    "output_dir": "checkpointing.checkpoint_dir",
    "save_steps": "checkpointing.save_period",
    "save_total_limit": "checkpointing.keep_top_k",
    "eval_steps": "grpo.val_period",
    "report_to": "logger.wandb_enabled",
}

# For those that no one key stands for.
ADVICE = {
    "args": "Pass settings as keywords, or as recipe keys in overrides=.",
    "callbacks": "Use on_step=.",
    "loss_type": (
        'The default is "dapo". Set loss_fn.token_level_loss to false for "grpo", '
        'loss_fn.constant_length for "dr_grpo" and loss_fn.use_cispo for "cispo", or pass loss=.'
    ),
    "logging_steps": "Leave it out, as every step is logged.",
    "use_vllm": "Leave it out, as one engine both samples and trains.",
    "resume_from_checkpoint": "Leave it out, as a run resumes by itself from its output=.",
    "push_to_hub": "Run `samestep export CHECKPOINT FOLDER --push REPO` afterwards.",
}
