"""A user's working folder: a recipe, a dataset and a reward, and ways to train in it."""

import json

import yaml
from safetensors.torch import load_file

import samestep

REWARDS = """
def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]

def even_ids(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) for ids in completion_ids]

def id_sum(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]

def first_is_low(completion_ids, **_):
    return [float(ids[0] < 60) for ids in completion_ids]
"""


class Workspace:
    def __init__(self, folder, model):
        self.folder = folder
        self.model = model
        self.checkpoints = folder / "results"
        self.recipe = folder / "tiny.yaml"
        rows = [{"input": f"{i} {'?' * (i % 7)}", "output": str(i)} for i in range(64)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "rewards.py").write_text(REWARDS)
        recipe = {
            "policy": {
                "model_name": str(model),
                "max_total_sequence_length": 64,
                "lr": 3e-3,
                "lr_schedule": "constant",
                "generation": {"max_new_tokens": 8},
            },
            "grpo": {
                "num_prompts_per_step": 4,
                "num_generations_per_prompt": 4,
                "max_num_steps": 3,
                "max_num_epochs": 1000,
            },
            "data": {"train": {"data_path": "rows.jsonl"}, "default": {"env_name": "python"}},
            "env": {"python": {"reward": "rewards.py:low_ids", "num_workers": 1}},
            "checkpointing": {"checkpoint_dir": str(self.checkpoints)},
            "logger": {"log_dir": str(folder / "logs"), "rollout_groups_per_step": None},
        }
        self.recipe.write_text(yaml.safe_dump(recipe))

    def train(self, *overrides, **options):
        return samestep.train(self.recipe, overrides, **options)

    def saved_steps(self):
        return sorted(int(path.name[5:]) for path in self.checkpoints.glob("step_*"))

    def log(self, name="metrics.jsonl"):
        path = max((self.folder / "logs").glob("exp_*")) / name
        return [json.loads(line) for line in path.read_text().splitlines()]

    def state(self, stem="master"):
        """One rank writes one file, and several write one each."""
        folder = self.checkpoints / f"step_{self.saved_steps()[-1]}/state"
        paths = [*folder.glob(f"{stem}.safetensors"), *folder.glob(f"{stem}-*.safetensors")]
        assert paths, f"{folder} has no {stem}"
        return {name: tensor for path in paths for name, tensor in load_file(path).items()}

    def state_bytes(self):
        folder = self.checkpoints / f"step_{self.saved_steps()[-1]}"
        return {path.name: path.read_bytes() for path in folder.glob("*/*.safetensors")}

    def checkpoint_bytes(self):
        return {path: path.read_bytes() for path in self.checkpoints.rglob("*") if path.is_file()}


def series(rows, name):
    return [row[name] for row in rows if name in row]
