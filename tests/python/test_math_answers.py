"""The math checker finds a reply's final answer, takes it whole, and compares it exactly."""

import json
import random
import re
from decimal import Decimal
from pathlib import Path

import pytest

from samestep import rewards
from samestep._environments.rewards.answers import dapo

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"


def scores(completion, *references, check=rewards.math):
    return check([completion] * len(references), references)


def turns(*contents):
    roles = ["assistant", "tool"] * len(contents)
    return [{"role": role, "content": each} for role, each in zip(roles, contents, strict=False)]


ENDS_ON_8 = [
    r"<think>Perhaps \boxed{5}. No.</think>The answer is 8.",
    r"<think>The final answer is 5. I hope</think>8",
    r"Perhaps \boxed{5}.</think>There are 8.",
    r"<think>5</think>8<think>Or \boxed{5}",
    r"[THINK]\boxed{5}[/THINK]8",
    r"<reasoning>\boxed{5}</reasoning> 8<|im_end|>",
    r"<|channel|>analysis<|message|>\boxed{5}<|end|><|channel|>final<|message|>8",
    r"\boxed{5}. Wait: \boxed{8}",
    r"\boxed{5}, no, \boxed{8}",
    r"\boxed{5}, or rather \boxed{8}",
    r"$\boxed{5}$ is wrong, and so $\boxed{8}$",
    "\\[\\boxed{5}\\]\nLet me redo that.\n\\[\\boxed{8}\\]",
    r"\boxed{5}. Wait, the answer is 8.",
    r"\boxed{5}. That is wrong. It's 8.",
    r"\boxed{5}. Wait, no: **8**",
    r"\boxed{5}. Correction: 8 apples.",
    r"\boxed{5} was a slip. The final answer is that she has 8 apples.",
    r"The final answer is 5. I hope so. But no: \boxed{8}",
    "The answer is 5.\nHmm.\n#### 8",
    "\\boxed{5}\n<answer>8</answer>",
    "<answer>5</answer> I slipped. <answer> 8 </answer>",
    r"<answer>\boxed{8}</answer> after 5 tries",
    "<answer>She has 8 apples.</answer> 5",
    "<answer>8 apples in 5 bags</answer>",
    "5 + 3\n<answer>\n8",
    r"\boxed{8}. Check: 8 - 3 = 5.",
    r"\boxed{8}. Wait, 8 - 3 = 5, so that holds.",
    r"\boxed{8}. This answer is right, as 3 of them leave 5.",
    r"\boxed{8}. The answer is 3 more than 5.",
    r"\boxed{8}, which is 5 too many",
    r"\boxed{8} and \boxed{8}",
    r"\boxed{8}. Let me check my answer: 8 - 3 = 5.",
    r"\boxed{8}. The final answer is correct, since 8 - 3 = 5.",
    r"\boxed{8}. A common wrong answer is 5.",
    r"\boxed{8}. If she loses 3, the answer is 5.",
    r"\boxed{8}. So the answer is about 10.",
    r"\boxed{5}. I made a mistake: 3 more came. So she has 8.",
    r"She has \boxed{5} red ones and so \boxed{8} in all.",
    "Wait, it's 5. Then 3 more make 8.",
    r"\boxed{8}. I put the final answer in \boxed{}.",
    "\\boxed{8}\n#### 5. Checking\nIt holds.",
    "\\boxed{8}\n#### Step 5\nIt holds.",
    r"\boxed{\boxed{8}}",
    r"5 + 3 = \fbox{8}, not 5",
    r"$\boxed 8$ from 5",
    r"\boxed{\textbf{8}}",
    r"\boxed{\text{8 apples}}",
    r"\boxed{8 \text{ cm}^2}",
    r"\boxed{8 eggs}",
    r"\boxed{\$8.00}",
    r"\boxed{x = 8}",
    r"\boxed{5 + 3 = 8}",
    r"\boxed{8^\circ}",
    "#### 8\nThat took 5 steps.",
    "Answer: 8\nThat took 5 steps.",
    "**Answer:** 8 (5 + 3)",
    "**Final Answer**\n\n8\n\nIt took 5 steps.",
    "Final answer: **8** apples in 5 bags",
    "The answer is: $8 for 5 apples",
    "The answer is 8, not 5.",
    "The answer is 8 because 13 - 8 = 5.",
    "The answer is 5 + 3 = 8.",
    "The answer is 5 apples + 3 apples = 8 apples.",
    "The answer is 5 plus 3, which is 8.",
    "The answer is 8!",
    "The answer is not 5. It is 8.",
    "The answer to part 5 is 8.",
    "The answer is 8 hours, or 480 minutes.",
    "Answer: 2 + 3 = 5 red ones. With the blue ones she has 8.",
    "Answer:\n1. She has 5.\n2. She buys more and has 8.",
    '{"steps": 5, "answer": "8", "tries": 5}',
    "She has **8** apples in 5 bags.",
    "She has **8 apples**. That is 5 too many.",
    "She had **5** apples. So she has 8.",
    "**Step 5:** she has 8",
    "She has `8`",
    "She has *8*.",
    "It is 8, not 5.",
    "She has 8 apples (5 red ones among them).",
    "She earns 2 * 4 = $8 in 5 days.",
    "After day 5, 8 are left.",
    "It costs $5 and then $3, so $8.",
    "It costs $5 each, so $x = 8$.",
    "The area is 8 cm^2.",
    "The area is 8 m\xb2.",
    "It moves at 8 m/s.",
    "It weighs 8kg.",
    "5 + 3 = <<5+3=8>>8 apples",
    "\\[\n\\begin{aligned}\nx &= 5 + 3 \\\\\n&= 8\n\\end{aligned}\n\\]",
    "\u7b54\u6848\u662f8\u3002",
    '8 <tool_call>{"n": 5}</tool_call>',
    r"\boxed{8}. Check: is it 5? No, 5 is too small.",
    r"\boxed{8}. Is it 5? That can't be right: 2 + 3 = 5.",
    "\\boxed{8}\n\nActually, 5 was the number of apples.",
    "\\boxed{8}\n\nThe other answers are 5 and 6.",
    r"\boxed{8}. No, 5 doesn't work.",
    r"\boxed{8}. I hope this answer is 100% clear.",
    r"\boxed{8}. Let me recompute: 8 - 3 = 5. Yes, that holds.",
    r"\boxed{8}. Let me recompute: 8 - 3 = 5, which she began with.",
    r"\boxed{5}. Actually, 8 is the answer.",
    r"\boxed{5}. Wait, let me recompute: 5+3=8. So the total is 8.",
    r"\boxed{5}. The correct value is 8.",
    r"\boxed{5}. Wait, that can't be right. 5+3=8, so it is 8.",
    r"\boxed{5}. Wait, I forgot 3 of them, so the total is 8.",
    "The correct total is 5. With 3 more she has 8.",
    "Working.\n### Final Answer\nNatalia sold **8** clips to 5 friends.",
    "**Final Answer:** She makes **$8** every day from 5 eggs.",
    "Therefore, Natalia sold 8 clips in 5 months.",
    "So he can read 5 books in 8 days.",
    "She buys 5 pens for $8.",
    "<answer>\n5 eggs are laid. She buys 3. She has 8.\n</answer>",
    "<answer>8 apples. She began with 5.</answer>",
    '{"final_answer": 8, "confidence": 0.9}',
    "{'answer': 8, 'tries': 5}",
    r"\boxed{\textbf{(C)}\ 8}",
    r"\boxed{\text{The answer is } 8}",
    r"\boxed{\color{red}{8}}",
    r"\boxed{\textcolor{red}{\frac{16}{2}}}",
    r"\boxed{\underline{8}}",
    r"\boxed{8 \text{ N}\cdot\text{m}}",
    r"\boxed{8 \frac{\text{m}}{\text{s}^2}}",
    r"\boxed{8\,\mu\text{m}}",
    r"\boxed{8\,\Omega}",
    r'8 <tool_call>{"text": "a \" </tool_call> \\boxed{5}"}</tool_call>',
    r'8 <tool_call>{"text": "</think> \\boxed{5}"}</tool_call>',
    r'8 <tool_call>{"text": "a </tool_call> \\boxed{5}',
    '<tool_call>{"n": "5"}</tool_call> 8',
    turns(r"\boxed{5}", "Wrong.", "8"),
    turns("5", "5", "8"),
    turns(r"\boxed{8}", "5", "Done."),
    turns("<think>5", "5", [{"type": "text", "text": "8"}]),
]


@pytest.mark.parametrize("completion", ENDS_ON_8, ids=str)
def test_the_final_answer_counts_however_it_is_marked_up(completion):
    assert scores(completion, "8", "5") == [1, 0]


@pytest.mark.parametrize(
    "completion",
    [
        r"<think>It is \boxed{8}",
        r"<think>It is \boxed{8}</think>",
        r"<think>\boxed{8}</think>I cannot tell.",
        r"\boxed{5}. Wait: \boxed{8",
        r"\boxed{5} or \boxed{8}",
        r"$\boxed{5}$, $\boxed{8}$",
        r"\boxed{5} \boxed{8}",
        r"\boxed{8} or maybe 5.",
        r"\boxed{5, 8}",
        r"\boxed{8 \text{ or } 5}",
        r"\boxed{8 \text{ or 5}}",
        r"\boxed{8\text{ m}, 5\text{ m}}",
        r"\boxed{x = 5 \text{ or } x = 8}",
        r"\boxed{x > 8}",
        r"\boxed{x \neq 8}",
        "The answer is 5 or 8.",
        "The answer is either $5$ or $8$.",
        "The answer is 8, or maybe 5.",
        "The answer is 8 apples or 5 apples.",
        "It is **5** or **8**.",
        "<answer>5 or 8</answer>",
        "#### 5, 8",
        r"\boxed{A - 8}",
        r"\boxed{(A) 5 \text{ or } (B) 8}",
        "1, 2, 3, 4, 5, 6, 7, 8",
        ", ".join(map(str, range(2000, 7, -1))),
    ],
    ids=lambda completion: completion[:50],
)
def test_a_thought_or_a_hedge_is_no_answer(completion):
    assert scores(completion, "8", "5") == [0, 0]


@pytest.mark.parametrize("frame", ["{}", "So we get {}.", "The answer is {} in all.", "**{}**"])
@pytest.mark.parametrize(
    ("written", "whole", "parts"),
    [
        (r"$\frac{1}{2}$", "0.5", ["1", "2"]),
        (r"\frac{1}{2} + \sqrt{2}", r"\sqrt2+0.5", ["0.5", r"\sqrt{2}"]),
        (r"2\sqrt{3}", r"\sqrt{12}", ["2", "3"]),
        (r"2 \sqrt 3", r"\sqrt{12}", ["2", "3"]),
        ("2\u221a3", r"\sqrt{12}", ["2", "3"]),
        ("2*sqrt(3)", r"\sqrt{12}", ["2", "3"]),
        ("3\u03c0", r"3\pi", ["3"]),
        ("1/2", "0.5", ["1", "2"]),
        ("2 1/2", "2.5", ["2", "0.5"]),
        ("2\xbd", "2.5", ["2", "0.5"]),
        ("1,000", "1000", ["1", "0"]),
        ("$1,234.50", "1234.5", ["1", "234.5"]),
        ("1 000 000", "1000000", ["1", "0"]),
        ("2,5", "2.5", ["2", "5"]),
        (".5", "0.5", ["5"]),
        ("\u22128", "-8", ["8"]),
        ("-$8", "-8", ["8"]),
        ("2^10", "1024", ["2", "10"]),
        ("1.6e-19", r"1.6\times10^{-19}", ["1.6", "-19"]),
        ("1.6 x 10^-19", "1.6e-19", ["1.6", "10"]),
        ("1.6 \xd7 10\u207b\xb9\u2079", "1.6e-19", ["1.6", "10"]),
        (r"1.6 \times 10^{-19}", "1.6e-19", ["1.6", "10"]),
        ("5 million", "5000000", ["5"]),
        ("2x + 1", "1+2x", ["2", "1"]),
        ("(3, 4)", "(3,4)", ["3", "4", "(4,3)"]),
        ("[0, 1)", "[0,1)", ["1", "[0,1]"]),
        ("x = 2 or x = 3", "3, 2", ["2", "3"]),
        ("3:45", "3:45", ["3", "45"]),
    ],
)
def test_an_answer_in_prose_is_taken_whole(frame, written, whole, parts):
    assert scores(frame.format(written), whole, *parts) == [1] + [0] * len(parts)


@pytest.mark.parametrize(
    ("boxed", "same", "different"),
    [
        (r"9.1 \times 10^{-31}", "9.1e-31", [r"1.6 \times 10^{-19}", "0", "9.1e-30", "9.11e-31"]),
        (r"1.6 \cdot 10^{-19} \text{ C}", 1.6e-19, [9.1e-31]),
        ("0.0000001", "1e-7", ["0.0000002", "0"]),
        ("0", "0.0", ["1e-20"]),
        (r"\frac{1}{2^{999}}", "2^{-999}", ["2^{-1000}"]),
        (r"\pi \times 10^{-30}", r"10^{-30}\pi", [r"\pi \times 10^{-20}"]),
        (r"6.02 \times 10^{23}", "602" + "0" * 21, ["6.022e23", "602" + "0" * 20 + "1"]),
        ("100000000000000000001", "10^{20}+1", ["1e20"]),
        ("1000000.4", "1000000.40", ["1000000"]),
        ("0.333333", r"\frac13", ["0.333"]),
        ("3.14159265", r"\pi", ["3.14", "22/7"]),
        ("0.33", "33/100", [r"\frac13"]),
        ("0.5000001", "0.50000010", ["0.5"]),
        ("0.30000000000000004", "0.3", ["0.30001"]),
        (r"3.33333 \times 10^{-9}", r"\frac{1}{3 \times 10^8}", ["3.3e-9"]),
        (r"\frac{1}{3} \approx 0.33", "1/3", ["0.3"]),
        (r"x \approx 0.33", "0.33", ["1/3"]),
        ("(1e-9, 2)", "(0.000000001, 2)", ["(2e-9, 2)", "(2, 1e-9)"]),
        ("(3, 2e-9, 1)", "(3, 0.000000002, 1)", ["(3, 3e-9, 1)", "(1, 2e-9, 3)"]),
        (r"\{1e-9, 0.5\}", r"\frac12, 10^{-9}", [r"\{2e-9, 0.5\}", "0.5"]),
        ("x = 1e-9", "x = 10^{-9}", ["x = 2e-9", "y = 1e-9"]),
        ("x < 1e-9", "x < 0.000000001", ["x < 2e-9", r"x \le 1e-9"]),
        (r"x \neq 0.5", r"x \ne \frac12", [r"x \neq 2"]),
        ("y = 0.5x + 1", r"y = \frac{x}{2} + 1", ["y = x + 1"]),
        ("10^{-20} x", r"\frac{x}{10^{20}}", ["10^{-30} x"]),
        (
            r"\begin{pmatrix} 1e-9 \\ 0.5 \end{pmatrix}",
            r"\begin{pmatrix} 10^{-9} \\ \frac12 \end{pmatrix}",
            [r"\begin{pmatrix} 0 \\ 0.5 \end{pmatrix}"],
        ),
        (r"25\%", "25", ["2.5", r"0.25\%", r"2500\%"]),
        (r"12.5\%", "12.5", ["12"]),
        (r"12.5 \text{ percent}", "1/8", ["1.25"]),
        ("0.25", "25%", [r"0.25000001\%"]),
        (r"5 \text{ million}", "5,000,000", ["5"]),
        (r"10{,}000", r"10,\!000", ["10"]),
        ("3250", r"3,\!250", ["3, 250"]),
        (r"10\,000", "10000", ["10", "0"]),
        ("2t", "t + t", ["2", "2s"]),
        ("x + h", "h + x", ["x + t"]),
        ("5", "5 cm", ["5t"]),
        ("5m", "5 m", ["6"]),
        (r"3\text{ h } 30\text{ min}", r"3 \text{ hours } 30 \text{ minutes}", ["3", "33", "90"]),
        ("3 + 0.5i", r"\frac{i}{2} + 3", ["3"]),
        (r"\sum_{k=1}^{3} k", "6", ["1"]),
        (r"\frac{1}{2} ?? \oops", r"\frac{1}{2} ?? \oops", ["0.5"]),
        (r"\text{dog}", "Dog", ["god"]),
        ("8", r"Since $5+3=8$, it is $\boxed{8}$.", [r"Not 8 but $\boxed{5}$."]),
        (r"0.1\overline{6}", "1/6", ["0.16"]),
        (r"33\frac{1}{3}\%", "1/3", ["33"]),
        ("4:00", "4", ["5:00"]),
        ("3 5", "3, 5", ["8", "15", "35"]),
        ("1/0", "1/0", ["0.5"]),
        (r"2\mathbf{a}+3\mathbf{b}", r"3\mathbf{b}+2\mathbf{a}", [r"3\mathbf{a}+2\mathbf{b}", "5"]),
        (r"3\mathbf{i}+4\mathbf{j}", r"4\mathbf{j}+3\mathbf{i}", [r"3\mathbf{i}+4\mathbf{k}"]),
        (r"2\mathrm{a}+3\mathrm{b}", "2a+3b", [r"3\mathrm{a}+2\mathrm{b}"]),
        (r"2\mathrm{\pi}", r"2\pi", ["2"]),
        ("5xy", "5yx", ["5"]),
        ("5ab", "5ba", ["5"]),
        ("5mn", "5nm", ["5"]),
        (r"9:00 \text{ AM}", "9 a.m.", [r"9:00 \text{ PM}", "21:00"]),
        (r"9:30 \text{ p.m.}", "21:30", ["9:30 AM", "9 PM"]),
        ("2:15", "02:15", ["4:30"]),
        ("3:4", "6:8", ["4:3"]),
        ("2024-01-05", "2024/1/5", ["2024-05-01", "2018"]),
        ("52_8", "52_{8}", ["52_6"]),
        ("2,2,3", "3, 2, 2", ["2,3", "2,3,3"]),
        (r"6.626\times10^{-34}\ \text{J}\cdot\text{s}", "6.626e-34", ["6.626e-33"]),
        ("5e-2", "0.05", ["0.5"]),
        ("2e-1", "-1 + 2e", ["2e"]),
        ("2e - 1", "2e-1", ["0.2"]),
    ],
)
def test_numbers_are_compared_at_their_own_scale(boxed, same, different):
    assert scores(f"\\boxed{{{boxed}}}", same, *different) == [1] + [0] * len(different)


def test_scaling_both_by_a_power_of_ten_changes_no_score():
    dice = random.Random(0)
    for _ in range(25):
        digits, power = dice.randint(100, 99998), dice.randint(-60, 60)
        same, near = (format(Decimal(n).scaleb(power - 2), "f") for n in (digits, digits + 1))
        assert scores(rf"\boxed{{{digits / 100} \times 10^{{{power}}}}}", same, near) == [1, 0]


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"\boxed{2} and \boxed{3}", "3, 2", "3"),
        (r"$x = \boxed{2}$ or $x = \boxed{3}$", "2, 3", "2"),
        (r"\boxed{2} pens and \boxed{3} cups", "2, 3", "2"),
        ("The answer is 1/2 or 0.5.", "0.5", "1"),
        ("A is tempting, but the answer is B.", "B", "A"),
        ("Answer: (B) 12 apples", "B", "A"),
        (r"\boxed{\text{(B)}}", "B", "A"),
        ("I pick **B**.", "(B)", "A"),
        ("<answer>New York</answer>", "new york", "York"),
        ("The answer is yes, because 2 > 1.", "Yes", "No"),
        ("Paris", "Paris", "Pairs"),
        (r"\boxed{C}. This answer is based on the passage.", "C", "A"),
        (r"\boxed{\text{Yes}}. The answer is supported by the text.", "Yes", "No"),
        ("\\boxed{B}\n\nThe other answers are too large.", "B", "A"),
        (r"\boxed{B}. Wait, the answer is C.", "C", "B"),
        (r"\boxed{\textbf{(C)}\ 8}", "C", "A"),
        (r"\boxed{C) 42}", "C", "A"),
        ("C) Paris", "C", "A"),
        (r"\boxed{\text{Answer: } C}", "C", "A"),
        ("C) Paris", "Paris", "Rome"),
        ("The correct option is C.", "C", "A"),
        ('{"answer": "C", "confidence": 0.9}', "C", "A"),
        ("Answer: Yes, it is prime.", "Yes", "No"),
        ("Answer: No, it is 9.", "No", "Yes"),
        ("The answer is 9:00 PM.", "9 PM", "9:00 AM"),
    ],
)
def test_lists_letters_and_words(completion, right, wrong):
    assert scores(completion, right, wrong) == [1, 0]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>Answer: 5</think>Answer: 8", [1, 0]),
        ("Answer: 5. Wait. Answer: 8.", [1, 0]),
        ("**Answer:** 8", [1, 0]),
        ("<answer>Answer: **8**</answer>", [1, 0]),
        ("Answer: 8\nSo $\\boxed{8}$, from 5 and 3.", [1, 0]),
        (turns("Answer: 5", "No.", "Answer: 8", "Yes.", "Good."), [1, 0]),
        ("<think>Answer: 5\n</think>I cannot tell.", [0, 0]),
        ("<think>Answer: 8", [0, 0]),
        ("Answer: 5\nNo: \\boxed{8}", [0, 0]),
        ("Answer: $5$ or $8$", [0, 0]),
        ("Answer: x = 5 or x = 8", [0, 0]),
        ("Answer: $5$/8", [0, 0]),
    ],
    ids=str,
)
def test_dapo_takes_the_last_answer_line_outside_thoughts_whole(completion, expected):
    assert scores(completion, "8", "5", check=dapo) == expected


def test_dapo_does_not_join_a_list_into_a_number():
    assert scores("Answer: 1, 2", "1,2", "12", check=dapo) == [1, 0]


@pytest.mark.parametrize(
    "piece", ["the answer is ", "\\boxed{", "\\boxed{}", "<answer>", "(", "$1 ", "**1", "1+", "9"]
)
def test_a_reply_that_repeats_itself_is_wrong_and_no_failure(piece):
    assert scores(piece * 3000, "8") == [0]


@pytest.mark.skipif(not GSM8K.exists(), reason="../shared/data/gsm8k is absent")
def test_worked_solutions_earn_their_own_answers_and_no_other_number_in_them():
    for line in GSM8K.read_text().splitlines()[:150]:
        solution = json.loads(line)["answer"]
        right = solution.rpartition("#### ")[2].replace(",", "")
        others = [n for n in re.findall(r"=(\d+)>>", solution) if n != right][-1:]
        assert scores(solution, right, *others) == [1] + [0] * len(others), solution
