"""Runs the example notebooks in a real kernel, on a generated model."""

import json
import re
from html import unescape
from pathlib import Path

import judge_stand_in
import nbformat
import pytest
from nbclient import NotebookClient
from test_report_page import browser  # noqa: F401

NOTEBOOKS = Path(__file__).parents[2] / "examples/notebooks"
CONFIGS = """---
configs:
- config_name: main
  data_files: [{split: train, path: rows.jsonl}, {split: test, path: rows.jsonl}]
---
"""


@pytest.fixture
def run_notebook(tmp_path, monkeypatch, models):
    """Gives its outputs. The cell that is tagged `parameters` is followed by others."""
    variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": tmp_path, "IPYTHONDIR": tmp_path}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def run(name, **parameters):
        model = str(models("llama", max_position_embeddings=4096))
        parameters |= {"MODEL": model, "STEPS": 2, "MAX_NEW_TOKENS": 8, "HELD_OUT": 3}
        notebook = nbformat.read(NOTEBOOKS / name, 4)
        assert not any(cell.get("outputs") for cell in notebook.cells)
        [settings] = [
            cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])
        ]
        settings.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
        return [output for cell in notebook.cells for output in cell.get("outputs", [])]

    return run


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


def test_gsm8k(run_notebook, tmp_path, request):
    (folder := tmp_path / "openai/gsm8k").mkdir(parents=True)  # It stands in for the hub's.
    rows = ({"question": f"{i} + 1?", "answer": f"Add one.\n#### {i + 1}"} for i in range(16))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "README.md").write_text(CONFIGS)
    outputs = run_notebook("gsm8k.ipynb")

    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert re.search(r"step 2/2 +reward \S+ \(brief -\S+, ends_with_answer \S+, math ", printed)
    assert any(re.search(r"steps .*2/2", text) for text in shown(outputs, "text/plain"))
    assert sum("'prompts': 3" in text for text in shown(outputs, "text/plain")) == 2
    assert (tmp_path / "runs/gsm8k/step_2/model/adapter_model.safetensors").is_file()

    [frame] = [html for html in shown(outputs, "text/html") if html.startswith("<iframe")]
    assert "last line" in unescape(frame)
    page = request.getfixturevalue("browser").new_page()
    page.set_content(frame)
    report = page.frame_locator("iframe")
    report.get_by_role("link", name="Rollouts").click()
    report.locator("#group").get_by_text("last line:").first.wait_for()
    assert report.locator("canvas, svg").count() > 0
    page.close()


def test_the_shop_agent(run_notebook, tmp_path, monkeypatch):
    with judge_stand_in.serve(monkeypatch, crowd=32) as judge:
        outputs = run_notebook("shop_agent.ipynb", JUDGE_URL=judge.url)
    assert (judge.most, judge.calls) == (32, 2 * 32 + 3)
    assert "{'tool_calls': 0.0, 'tool_errors': 0.0}" in shown(outputs, "text/plain")
    lines = (tmp_path / "runs/shop/exp_001/metrics.jsonl").read_text().splitlines()
    assert all(json.loads(line)["train/reward/polite"] > 0 for line in lines) and len(lines) == 2
