from concurrent.futures import ThreadPoolExecutor

import math_verify
import pytest

from samestep import rewards
from samestep._environments.rewards.answers import dapo


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("So it is \\boxed{72}.", "72", 1.0),
        ("48 + 24, so the answer is 72", 72, 1.0),
        ("The answer is 73", "72", 0.0),
        ("I give up", "72", 0.0),
        ("", "72", 0.0),
        ("$0.5$", "\\frac{1}{2}", 1.0),
        ("\\boxed{(x+1)^2}", "x^2+2x+1", 1.0),
        ("2125", "2,125", 1.0),
        ("7", "007", 1.0),
        ("0.00001", 1e-05, 1.0),
        ("0.00001", "1e-05", 1.0),
        ("0.0001", "1e-05", 0.0),
        ("0.2", "2e-1", 0.0),  # Euler's number.
        ("42", "4.2E+01", 1.0),
        ("42", "\uff14\uff12", 1.0),
        ("-1200", "\u20131\xa0200", 1.0),
        ("72", "48 + 24 = <<48+24=72>>72\n#### 72", 1.0),
        ([{"role": "assistant", "content": "72"}, {"role": "tool", "content": "3"}], 72.0, 1.0),
        ("72", None, None),
        ("72", "", None),
    ],
)
def test_math(completion, answer, score):
    assert rewards.math([completion], [answer], prompts=["unused"]) == [score]


def test_fault_reward_the_checker_works_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(rewards.math, ["1/2", "1/3"], ["0.5"] * 2).result() == [1.0, 0.0]


@pytest.mark.parametrize("stage", ["parser.extract_target_from_pred", "grader.sympy_expr_eq"])
@pytest.mark.parametrize(
    ("inside", "outside"),
    [(RecursionError, RecursionError), (math_verify.errors.TimeoutException, TimeoutError)],
)
def test_fault_reward_a_checker_error_is_never_a_zero(monkeypatch, stage, inside, outside):
    def fail(*args, **kwargs):
        raise inside("failed")

    monkeypatch.setattr(f"math_verify.{stage}", fail)
    with pytest.raises(outside):
        rewards.math(["1/2"], ["0.5"])


def test_an_unreadable_reference_is_an_error():
    with pytest.raises(ValueError, match="cannot read the reference"):
        rewards.math(["1"], ["Work, but no result. ####"])


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("Answer: 3\nNo, wait.\nanswer : $x = 1,000$ dollars", "1000", 1.0),
        ("Answer: $\\boxed{\\frac12}$", "\\frac{1}{2}", 1.0),
        ("Answer: 90^\\circ", 90, 1.0),
        ("Answer: 0.5", "\\frac{1}{2}", 0.0),
        ("\\boxed{4}", "4", 0.0),
        ("Answer: 4\n" + "." * 300, "4", 0.0),
    ],
)
def test_dapo(completion, answer, score):
    assert dapo([completion], [answer]) == [score]
