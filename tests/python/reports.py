"""Run folders for the report's tests, and the command that reads them."""

import argparse
import json

import yaml

from samestep._commands import report as _report


def sample(text="yes", reward=1.0, advantage=0.5, **more):
    ids = {"token_ids": [1, 2, 3], "turns": [[0, 3]], "finish_reason": "stop", "masked": False}
    return {"text": text, "reward": reward, "advantage": advantage} | ids | more


def group(step, prompt="why?", samples=None, **more):
    return {"step": step, "row": 0, "prompt": prompt, "samples": samples or [sample()]} | more


def rewards(*values):
    return [{"step": step, "train/reward": value} for step, value in enumerate(values, 1)]


def write_run(folder, rows=None, groups=(), recipe=None):
    folder.mkdir(parents=True)
    for name, lines in (("metrics", rewards(0, 1) if rows is None else rows), ("rollouts", groups)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe or {"grpo": {"seed": 1}}))
    return folder


def report(output, *runs):
    parser = argparse.ArgumentParser()
    _report.add_flags(parser)
    _report.run(parser.parse_args([*map(str, runs), "--output", str(output)]))
    return output
